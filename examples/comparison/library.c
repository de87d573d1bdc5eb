/* A library with parents and children, which is not thread-safe. It prints what is freed and each
 * misuse, and gives no memory back, so that a misuse cannot crash it. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct thing {
    struct thing *parent;
    atomic_int freed, calls, children;
} thing;

static void say(const char *what) { dprintf(STDOUT_FILENO, "%s\n", what); }

thing *parent_new(void) { return calloc(1, sizeof(thing)); }

thing *child_new(thing *parent)
{
    thing *child = parent_new();
    child->parent = parent;
    parent->children++;
    return child;
}

void thing_free(thing *self)
{
    if (self->freed++ || self->calls || self->children)
        say("misuse");
    if (self->parent)
        self->parent->children--;
    say("freed");
}

void thing_call(thing *self)
{
    if (self->calls++ || self->freed)
        say("misuse");
    usleep(300000);
    self->calls--;
}
