/* The helper for DOCKER_NET_ENTER = privileged. Its file carries CAP_SYS_ADMIN.
 *
 *   enter STACK_LIMIT PROGRAM [ARGUMENT...]   enter the caller's run, drop the capability, execute PROGRAM
 *   enter                                     exit 0 if the capability is in effect
 *
 * The caller has no say in what is entered or mounted: both come from the daemon, which knows the run from
 * the kernel. Each variable arrives behind a "_", which hides it from the loader's secure mode.
 * SOCKET_PATH and PROTOCOL_VERSION are defined on the compiler's command line.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/mount.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

struct reply {
    int connection, descriptor;
    char fields[16384]; /* a word and its arguments, each ended by NUL */
};

static int exchange(struct reply *reply, const char *verb, const char *first, const char *second)
{
    struct sockaddr_un address = {AF_UNIX, SOCKET_PATH};
    struct ucred peer;
    socklen_t peer_size = sizeof peer;
    if (connect(reply->connection, (struct sockaddr *)&address, sizeof address) ||
        getsockopt(reply->connection, SOL_SOCKET, SO_PEERCRED, &peer, &peer_size) || peer.uid != 0)
        return -1;

    const char *fields[] = {PROTOCOL_VERSION, verb, first, second};
    uint32_t length = 0;
    struct iovec parts[5] = {{&length, sizeof length}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 1};
    for (int i = 0; i < 4 && fields[i]; i++) {
        parts[message.msg_iovlen++] = (struct iovec){(void *)fields[i], strlen(fields[i]) + 1};
        length += strlen(fields[i]) + 1;
    }
    length = htonl(length);
    sendmsg(reply->connection, &message, MSG_NOSIGNAL); /* if this fails, so does the read */

    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = {0};
    message = (struct msghdr){.msg_iov = parts, .msg_iovlen = 1,
                              .msg_control = &control, .msg_controllen = sizeof control};
    if (recvmsg(reply->connection, &message, MSG_WAITALL | MSG_CMSG_CLOEXEC) != sizeof length)
        return -1;
    if (control.header.cmsg_type == SCM_RIGHTS && control.header.cmsg_len == CMSG_LEN(sizeof(int)))
        memcpy(&reply->descriptor, CMSG_DATA(&control.header), sizeof(int));
    length = ntohl(length);
    if (length > sizeof reply->fields - 4)
        length = sizeof reply->fields - 4;
    return recv(reply->connection, reply->fields, length, MSG_WAITALL) == (ssize_t)length ? 0 : -1;
}

/* Our exit would pass for the job's, so this waits for as long as the daemon is away. */
static struct reply ask(const char *verb, const char *first, const char *second)
{
    for (;; usleep(200000)) {
        struct reply reply = {socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), -1, ""};
        if (!exchange(&reply, verb, first, second))
            return reply;
        close(reply.connection);
        close(reply.descriptor);
    }
}

static const char *next(const char *field)
{
    return field + strlen(field) + 1;
}

static int attach(char kind, const char *source, const char *target)
{
    struct mount_attr read_only = {.attr_set = MOUNT_ATTR_RDONLY};
    int flags = OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_RECURSIVE | AT_SYMLINK_NOFOLLOW;
    int tree = syscall(SYS_open_tree, AT_FDCWD, source, flags);
    return tree < 0 ||
           (kind == 'r' &&
            syscall(SYS_mount_setattr, tree, "", AT_EMPTY_PATH | AT_RECURSIVE, &read_only, sizeof read_only)) ||
           syscall(SYS_move_mount, tree, "", AT_FDCWD, target, MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_SYMLINKS);
}

/* Each mount is a kind, a source and a target, as in entering.py. */
static int join(int network, const char *mounts)
{
    if (setns(network, CLONE_NEWNET))
        return -1;
    if (*mounts && (unshare(CLONE_NEWNS) || syscall(SYS_mount, NULL, "/", NULL, MS_REC | MS_SLAVE, NULL)))
        return -1;
    for (const char *kind = mounts; *kind; kind = next(next(next(kind))))
        if (attach(*kind, next(kind), next(next(kind))) && *kind != '?')
            return -1;
    return 0;
}

int main(int argc, char **argv, char **envp)
{
    if (argc < 3)
        return unshare(CLONE_NEWUTS) != 0;

    struct reply reply = ask("join", NULL, NULL);
    const char *argument = next(reply.fields);
    if (strcmp(reply.fields, "ok")) {
        fprintf(stderr, "condor_docker_net: cannot enter a job's namespace: %s\n", argument);
        return 1;
    }
    int failure = join(reply.descriptor, argument) ? errno : 0;

    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[2] = {0};
    if (syscall(SYS_capset, &header, none))
        abort();
    if (failure && strcmp(ask("failed", strerror(failure), NULL).fields, "pass"))
        for (;;)
            pause(); /* the daemon has told the starter to evict us */
    close(reply.connection);

    struct rlimit stack;
    getrlimit(RLIMIT_STACK, &stack);
    stack.rlim_cur = (rlim_t)strtoll(argv[1], NULL, 10);
    setrlimit(RLIMIT_STACK, &stack);
    for (char **variable = envp; *variable; variable++)
        *variable += **variable == '_';
    execve(argv[2], argv + 2, envp);

    char number[16];
    snprintf(number, sizeof number, "%d", errno);
    fprintf(stderr, "condor_docker_net: cannot execute %s: %m\n", argv[2]);
    ask("exec-failed", argv[2], number);
    return 127;
}
