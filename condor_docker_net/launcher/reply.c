#include "reply.h"

#include <stdlib.h>
#include <string.h>

/* Returns 0 unless the text is a decimal number from 1 to `most`. */
static size_t parse_count(const char *text, size_t most)
{
    size_t count = 0;
    for (; *text; text++) {
        if (*text < '0' || *text > '9' || count > most)
            return 0;
        count = count * 10 + (size_t)(*text - '0');
    }
    return count <= most ? count : 0;
}

bool parse_reply(char *body, size_t length, struct reply *reply)
{
    *reply = (struct reply){0};
    if (!length || body[length - 1])
        return false;
    size_t total = 0;
    for (size_t i = 0; i < length; i++)
        total += !body[i];
    char **fields = reply->fields = calloc(total + 1, sizeof *fields);
    reply->steps = calloc(total, sizeof *reply->steps);
    if (!fields || !reply->steps)
        goto malformed;
    for (size_t i = 0; i < total; i++, body += strlen(body) + 1)
        fields[i] = body;

    if (strcmp(fields[0], "steps")) {
        reply->refusal = fields[total - 1];
        return true;
    }
    for (size_t i = 1, count; i < total; i += 1 + count) {
        if (!(count = parse_count(fields[i], total - i - 1)))
            goto malformed;
        fields[i] = NULL; /* ends the words of the step before */
        reply->steps[reply->count++] = (struct step){fields + i + 1, count};
    }
    return true;

malformed:
    free_reply(reply);
    return false;
}

void free_reply(struct reply *reply)
{
    free(reply->fields);
    free(reply->steps);
    *reply = (struct reply){0};
}
