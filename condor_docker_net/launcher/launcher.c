/* The launcher is the only program that HTCondor executes for a job. The name under which it runs is its role.
 *
 * It sends the daemon what it knows, performs the steps of the reply, and asks again until a step executes a program
 * or exits. wire/steps.py says what each step does. While the daemon is away, a Python program answers in its place.
 * It is static and keeps little on the stack, because it starts with the job's environment and limits.
 *
 * The copy named `enter` has CAP_SYS_ADMIN. It takes steps only from a peer that is root, and the daemon knows the
 * caller's run from the kernel, so the caller has no say in what is entered or mounted.
 *
 *   enter STACK_LIMIT PROGRAM [ARGUMENT...]   enter the caller's run, and execute PROGRAM without the capability
 *   enter                                     exit 0 if the capability is in effect
 *
 * SOCKET_PATH, LIBEXEC and PROTOCOL_VERSION are defined on the compiler's command line.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/mount.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "reply.h"

enum { HEADER = 4, MAX_REPLY = 64 << 20, MAX_DESCRIPTORS = 2, RETRY_MICROSECONDS = 200000 };
enum { MAX_SHORT_FACT = 512, WHOLE = 1 << 30 }; /* how much of a text is sent */

struct bytes {
    char *data;
    size_t size;
};

struct answer {
    int connection, descriptors[MAX_DESCRIPTORS];
    char *body;
    struct reply reply;
};

static const char *role;
static char **arguments;   /* ours, without the program's name */
static struct bytes facts; /* what we tell the daemon: pairs of a name and a value */
static struct answer answer = {.connection = -1, .descriptors = {-1, -1}};
static long timeout = 2, patience; /* seconds to wait for a daemon that is silent, and for one that is down */

/* Memory, files and children */

static void *allocated(void *memory)
{
    if (!memory)
        abort();
    return memory;
}

static void append(struct bytes *to, const void *data, size_t size)
{
    to->data = allocated(realloc(to->data, to->size + size + 1));
    memcpy(to->data + to->size, data, size);
    to->data[to->size += size] = 0;
}

/* Appends a text up to its first NUL, which ends the field, so that no text can inject a second field. */
static void add_field(struct bytes *to, const char *text, size_t most)
{
    append(to, text, strnlen(text, most));
    append(to, "", 1);
}

static void note(const char *name, const char *value, size_t most)
{
    add_field(&facts, name, WHOLE);
    add_field(&facts, value ? value : "", most);
}

static void note_number(const char *name, int number)
{
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    note(name, text, WHOLE);
}

static struct bytes read_all(int descriptor)
{
    static char chunk[1 << 16];
    struct bytes content = {0};
    for (ssize_t size; (size = TEMP_FAILURE_RETRY(read(descriptor, chunk, sizeof chunk))) > 0;)
        append(&content, chunk, (size_t)size);
    return content;
}

static int write_all(int descriptor, const char *data, size_t size)
{
    for (ssize_t done; size; data += done, size -= (size_t)done)
        if ((done = TEMP_FAILURE_RETRY(write(descriptor, data, size))) < 0)
            return -1;
    return 0;
}

static int replace_input(const char *data, size_t size)
{
    int file = memfd_create("input", 0);
    return file < 0 || write_all(file, data, size) || lseek(file, 0, SEEK_SET) ||
           (file && (dup2(file, 0) < 0 || close(file)));
}

static int write_file(const char *path, const char *text)
{
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    return file < 0 || write_all(file, text, strlen(text)) || close(file);
}

static size_t length_of(char **words)
{
    size_t count = 0;
    while (words[count])
        count++;
    return count;
}

static char **with_arguments(char **words)
{
    size_t first = length_of(words), second = length_of(arguments);
    char **all = allocated(calloc(first + second + 1, sizeof *all));
    memcpy(mempcpy(all, words, first * sizeof *all), arguments, second * sizeof *all);
    return all;
}

static int wait_for(pid_t child)
{
    int status = 0;
    return child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0 ? -1 : status;
}

/* Captures a program's output and returns its wait status. A `request` goes to the stand-in, with no environment. */
static int capture(char **argv, const struct bytes *request, struct bytes *output)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return -1;
    pid_t child = fork();
    if (!child) {
        struct rlimit stack;
        if (request && !getrlimit(RLIMIT_STACK, &stack)) {
            stack.rlim_cur = stack.rlim_max < 8 << 20 ? stack.rlim_max : 8 << 20;
            setrlimit(RLIMIT_STACK, &stack);
        }
        if (dup2(ends[1], 1) == 1 && !(request && replace_input(request->data, request->size)))
            execve(argv[0], argv, request ? (char *[]){NULL} : environ);
        dprintf(2, "condor_docker_net: cannot execute %s: %m\n", argv[0]);
        _exit(127);
    }
    close(ends[1]);
    *output = read_all(ends[0]);
    close(ends[0]);
    return wait_for(child);
}

static void drop_capabilities(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[2] = {0};
    if (getuid() && geteuid() && syscall(SYS_capset, &header, none)) /* root keeps its capabilities */
        abort();
}

/* Requests to the daemon */

static void forget(struct answer *old)
{
    close(old->connection);
    for (int i = 0; i < MAX_DESCRIPTORS; i++)
        close(old->descriptors[i]);
    free(old->body);
    free_reply(&old->reply);
    *old = (struct answer){.connection = -1, .descriptors = {-1, -1}};
}

static struct bytes request_for(const char *verb, const struct bytes *fields)
{
    struct bytes request = {0};
    append(&request, "\0\0\0\0" PROTOCOL_VERSION, HEADER + sizeof PROTOCOL_VERSION);
    add_field(&request, verb, WHOLE);
    if (fields)
        append(&request, fields->data, fields->size);
    memcpy(request.data, &(uint32_t){htonl((uint32_t)request.size - HEADER)}, HEADER);
    return request;
}

static int receive(struct answer *from, void *data, size_t size)
{
    for (ssize_t done; size; data = (char *)data + done, size -= (size_t)done) {
        union {
            struct cmsghdr header;
            char room[CMSG_SPACE(sizeof from->descriptors)];
        } control = {0};
        struct msghdr message = {.msg_iov = &(struct iovec){data, size}, .msg_iovlen = 1,
                                 .msg_control = &control, .msg_controllen = CMSG_LEN(sizeof from->descriptors)};
        if ((done = TEMP_FAILURE_RETRY(recvmsg(from->connection, &message, MSG_CMSG_CLOEXEC))) <= 0) {
            errno = !done ? ECONNRESET : errno == EAGAIN ? ETIMEDOUT : errno;
            return -1;
        }
        if (message.msg_controllen && control.header.cmsg_type == SCM_RIGHTS)
            memcpy(from->descriptors, CMSG_DATA(&control.header), control.header.cmsg_len - CMSG_LEN(0));
    }
    return 0;
}

static int exchange(const char *verb, const struct bytes *fields, struct answer *next)
{
    struct sockaddr_un address = {AF_UNIX, SOCKET_PATH};
    struct timeval limit = {timeout, 0};
    struct ucred peer;
    int connection = next->connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) ||
        setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) ||
        connect(connection, (struct sockaddr *)&address, sizeof address) ||
        getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}))
        return -1;
    if (peer.uid != 0 && !strcmp(role, "enter"))
        return errno = EPERM, -1;

    struct bytes request = request_for(verb, fields);
    ssize_t done = 0; /* The daemon may refuse without reading the request, so read the reply even if sending fails. */
    for (size_t sent = 0; sent < request.size && done >= 0; sent += (size_t)done)
        done = TEMP_FAILURE_RETRY(send(connection, request.data + sent, request.size - sent, MSG_NOSIGNAL));
    free(request.data);

    uint32_t length;
    if (receive(next, &length, HEADER))
        return -1;
    if ((length = ntohl(length)) > MAX_REPLY)
        return errno = EMSGSIZE, -1;
    if (receive(next, next->body = allocated(malloc(length + 1)), length))
        return -1;
    return parse_reply(next->body, length, &next->reply) ? 0 : (errno = EPROTO, -1);
}

/* Asks the stand-in, telling it why the daemon gave no steps, and replaces `next` with its answer. */
static bool ask_stand_in(struct answer *next, int error)
{
    size_t known = facts.size;
    note(next->reply.refusal ? "refused" : "away", next->reply.refusal ? next->reply.refusal : strerror(error), WHOLE);
    struct bytes output = {0};
    int status = capture((char *[]){LIBEXEC "/stand-in", NULL}, &facts, &output);
    facts.size = known;
    forget(next);
    next->body = output.data;
    return !status && parse_reply(output.data, output.size, &next->reply) && !next->reply.refusal;
}

static void ask(void)
{
    struct answer next = {.connection = -1, .descriptors = {-1, -1}};
    for (time_t began = time(NULL); exchange("launch", &facts, &next) || next.reply.refusal; forget(&next)) {
        int error = errno;
        if (strcmp(role, "enter") && (!patience || labs(time(NULL) - began) > patience)) {
            if (ask_stand_in(&next, error))
                break;
            if (!strcmp(role, "finish")) { /* The job is done, so give up rather than hold back its output. */
                if (*arguments)
                    execv(*arguments, arguments);
                exit(0);
            }
            sleep(2);
        }
        usleep(RETRY_MICROSECONDS);
    }
    forget(&answer); /* close the old connection only now: the daemon checks our namespace when we hang up */
    answer = next;
}

/* The steps. Each returns 0 on success, and otherwise sets errno. */

static long number(const char *text)
{
    return strtol(text, NULL, 10);
}

static int do_read(const char *variable)
{
    const char *path = getenv(variable);
    int file = !strcmp(variable, "stdin") ? dup(0) : path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    struct bytes content = read_all(file);
    note(variable, content.data, WHOLE);
    free(content.data);
    close(file);
    return 0;
}

static int do_getenv(const char *prefix)
{
    char **entry = environ;
    while (*entry && strncmp(*entry, prefix, strlen(prefix)))
        entry++;
    if (*entry)
        note("env", *entry, MAX_SHORT_FACT);
    return 0;
}

static int do_run(char **words)
{
    struct bytes output = {0};
    int status = capture(with_arguments(words), NULL, &output);
    if (status < 0)
        return -1;
    note("output", output.data, WHOLE);
    note_number("status", WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status));
    return 0;
}

/* Sets errno from the wait status of a child that exits with an errno, and returns it. */
static int child_result(int status)
{
    if (status >= 0)
        errno = WIFEXITED(status) ? WEXITSTATUS(status) : ECHILD;
    return errno;
}

static int do_trial(char **words)
{
    pid_t child = fork();
    if (!child) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) || ptrace(PTRACE_TRACEME, 0, NULL, NULL))
            _exit(0); /* tracing is not allowed, so assume that the program is fine */
        execv(words[0], words);
        _exit(errno);
    }
    int status = wait_for(child);
    if (status >= 0 && WIFSTOPPED(status)) { /* before the program's first instruction */
        kill(child, SIGKILL);
        wait_for(child);
    }
    return status >= 0 && WIFEXITED(status) && child_result(status);
}

static int do_offer(void)
{
    char users[64], groups[64];
    snprintf(users, sizeof users, "%u %u 1", getuid(), getuid());
    snprintf(groups, sizeof groups, "%u %u 1", getgid(), getgid());
    pid_t child = fork();
    if (!child) {
        if (unshare(CLONE_NEWUSER | CLONE_NEWNET) || write_file("/proc/self/setgroups", "deny") ||
            write_file("/proc/self/uid_map", users) || write_file("/proc/self/gid_map", groups))
            _exit(errno);
        exchange("offer", NULL, &answer); /* the next answer tells whether it was taken */
        _exit(0);
    }
    return child_result(wait_for(child));
}

static int remount_read_only(int tree)
{
    struct statfs status;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", tree);
    if (fstatfs(tree, &status))
        return -1;
    long kept = status.f_flags & (MS_NOSUID | MS_NODEV | MS_NOEXEC);
    return (int)syscall(SYS_mount, NULL, path, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | kept, NULL);
}

/* Bind-mounts `source`, which may be a symbolic link. Without mount_setattr only one mount can be made read-only,
 * so the mounts below `source` are then left out. */
static int do_attach(const char *source, const char *target, bool read_only)
{
    struct mount_attr change = {.attr_set = MOUNT_ATTR_RDONLY};
    bool late = read_only && syscall(SYS_mount_setattr, -1, NULL, 0, NULL, 0) && errno == ENOSYS;
    int flags = OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | (late ? 0 : AT_RECURSIVE) | AT_SYMLINK_NOFOLLOW;
    int tree = (int)syscall(SYS_open_tree, AT_FDCWD, source, flags);
    return tree < 0 ||
           (read_only && !late &&
            syscall(SYS_mount_setattr, tree, "", AT_EMPTY_PATH | AT_RECURSIVE, &change, sizeof change)) ||
           syscall(SYS_move_mount, tree, "", AT_FDCWD, target, MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_SYMLINKS) ||
           (late && remount_read_only(tree)) || close(tree);
}

/* Executes `enter`. A file capability strips variables and caps the stack, so pass both on for main to restore. */
static int do_escalate(char **words)
{
    struct rlimit stack;
    char limit[32];
    getrlimit(RLIMIT_STACK, &stack);
    snprintf(limit, sizeof limit, "%lld", (long long)stack.rlim_cur);
    char **hidden = allocated(calloc(length_of(environ) + 1, sizeof *hidden));
    for (size_t i = 0; environ[i]; i++)
        if (asprintf(&hidden[i], "_%s", environ[i]) < 0)
            abort();
    arguments = with_arguments(words);
    execve(LIBEXEC "/enter", with_arguments((char *[]){LIBEXEC "/enter", limit, NULL}), hidden);
    arguments += length_of(words);
    return -1;
}

static int do_exec(char **words)
{
    char **argv = with_arguments(words);
    drop_capabilities();
    return *argv ? execv(*argv, argv) : (errno = EINVAL);
}

static int perform(const struct step *step)
{
    char **word = step->words + 1;
#define IS(name, least) (!strcmp(step->words[0], name) && step->count > (least))
    if (IS("note", 2))      return note(word[0], word[1], WHOLE), 0;
    if (IS("wait", 2))      return timeout = number(word[0]), patience = number(word[1]), 0;
    if (IS("read", 1))      return do_read(word[0]);
    if (IS("getenv", 1))    return do_getenv(word[0]);
    if (IS("putenv", 1))    return putenv(allocated(strdup(word[0])));
    if (IS("unsetenv", 1))  return unsetenv(word[0]);
    if (IS("input", 1))     return replace_input(word[0], strlen(word[0]));
    if (IS("print", 2))     return write_all((int)number(word[0]), word[1], strlen(word[1])), 0;
    if (IS("run", 1))       return do_run(word);
    if (IS("trial", 1))     return do_trial(word);
    if (IS("sleep", 1))     return sleep((unsigned)number(word[0])), 0;
    if (IS("offer", 0))     return do_offer();
    if (IS("setns", 2))     return setns(answer.descriptors[number(word[0]) != 0], (int)number(word[1]));
    if (IS("unshare", 1))   return unshare((int)number(word[0]));
    if (IS("mount", 3))     return (int)syscall(SYS_mount, word[0], word[1], word[0], number(word[2]), NULL);
    if (IS("unmount", 1))   return (int)syscall(SYS_umount2, word[0], 0);
    if (IS("attach", 3))    return do_attach(word[0], word[1], number(word[2]));
    if (IS("write", 2))     return write_file(word[0], word[1]);
    if (IS("escalate", 0))  return do_escalate(word);
    if (IS("exec", 0))      return do_exec(word);
    if (IS("exit", 1))
        exit((int)number(word[0]));
    if (IS("take-arguments", 0)) {
        for (; *arguments; arguments++)
            note("argument", *arguments, WHOLE);
        return 0;
    }
    return errno = ENOSYS;
}

static void perform_all(const struct reply *reply)
{
    for (size_t i = 0, optional_to = 0; i < reply->count; i++) {
        const struct step *step = &reply->steps[i];
        if (IS("try", 1)) {
            optional_to = i + strtoul(step->words[1], NULL, 10);
        } else if (perform(step)) {
            if (optional_to && i <= optional_to) {
                i = optional_to < reply->count ? optional_to : reply->count;
                continue;
            }
            note_number("errno", errno);
            note("step", step->words[0], WHOLE);
            note("object", step->words[1], MAX_SHORT_FACT);
            note("stage", "failed", WHOLE);
            return;
        }
    }
}

int main(int argc, char **argv)
{
    role = basename((const char *)getauxval(AT_EXECFN));
    arguments = argv + (argc > 0);
    if (strcmp(role, "enter")) {
        drop_capabilities();
    } else if (argc < 3) {
        return unshare(CLONE_NEWUTS) != 0;
    } else {
        struct rlimit stack;
        getrlimit(RLIMIT_STACK, &stack);
        stack.rlim_cur = (rlim_t)strtoll(*arguments++, NULL, 10);
        setrlimit(RLIMIT_STACK, &stack);
        for (char **entry = environ; *entry; entry++)
            *entry += **entry == '_';
        timeout = 0; /* wait without limit */
    }
    note("role", role, MAX_SHORT_FACT);
    note("first", *arguments, MAX_SHORT_FACT);
    for (;;) {
        ask();
        perform_all(&answer.reply);
    }
}
