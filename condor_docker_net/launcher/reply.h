/* The daemon's reply to the launcher. wire/protocol.py describes the format. */
#include <stdbool.h>
#include <stddef.h>

struct step {
    char **words; /* its name, its arguments, and NULL */
    size_t count; /* of the words, so at least 1 */
};

struct reply {
    char **fields;
    const char *refusal; /* the reason, if the reply has no steps */
    struct step *steps;
    size_t count; /* of the steps */
};

/* The reply points into the body. If this returns false, the body is malformed and there is nothing to free. */
bool parse_reply(char *body, size_t length, struct reply *reply);
void free_reply(struct reply *reply);
