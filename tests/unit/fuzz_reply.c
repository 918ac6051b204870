/* Feeds the launcher's reply parser the bodies on the standard input, each after its length, and prints what it made
 * of each. Every body has an allocation of exactly its size, so that the sanitizers see any step beyond it. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "reply.h"

static void print_word(const char *word)
{
    putchar('x');
    for (; *word; word++)
        printf("%02x", (unsigned char)*word);
}

int main(void)
{
    for (uint32_t length; fread(&length, sizeof length, 1, stdin) == 1; putchar('\n')) {
        char *body = malloc(length);
        struct reply reply;
        if (fread(body, 1, length, stdin) != length)
            return 1;
        if (!parse_reply(body, length, &reply)) {
            printf("malformed");
        } else {
            if (reply.refusal) {
                printf("refused ");
                print_word(reply.refusal);
            }
            for (size_t i = 0; i < reply.count; i++) {
                printf("/%zu", reply.steps[i].count);
                for (char **word = reply.steps[i].words; *word; word++)
                    print_word(*word);
            }
            free_reply(&reply);
        }
        free(body);
    }
    return 0;
}
