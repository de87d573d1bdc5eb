/* A C library that knows nothing of Python, is not thread-safe, and counts each misuse: a freed
 * node, a parent or an item freed too early, a buffer that has changed, or two threads at once in
 * one tree. A call on a node also enters the trees of the items that it holds. */
#include "strict.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { ALIVE = 0x11fe11fe, ITEMS = 4, REMEMBERED = 1 << 20 };

struct node {
    _Atomic int mark, children, holders, references;
    long serial;
    node *parent, *root, *items[ITEMS];
    _Atomic uintptr_t visitor;
    int depth;
    char *buffer, data[8];
    int (*sink)(node *);
    struct {
        int mark;
    } part;
};

static _Atomic long faults, alive, serials, frees, free_order[REMEMBERED];
static _Thread_local char this_thread;

long misuses(void) { return faults; }
long nodes_alive(void) { return alive; }
long serial_of(node *self) { return self->serial; }
/* Its place among all frees, from 1, or 0 if it is alive. */
long freed_at(long serial) { return free_order[serial % REMEMBERED]; }

static int require(int condition)
{
    faults += !condition;
    return condition;
}

static int enter(node *self)
{
    if (!require(self->mark == ALIVE && self->root->mark == ALIVE))
        return 0;
    uintptr_t nobody = 0, me = (uintptr_t)&this_thread;
    node *root = self->root;
    if (!require(root->visitor == me ||
                 atomic_compare_exchange_strong(&root->visitor, &nobody, me)))
        return 0;
    root->depth++;
    if (++this_thread % 16 == 0) /* so that an overlap shows on a busy machine too */
        sched_yield();
    return 1;
}

static void leave(node *self)
{
    if (!--self->root->depth)
        self->root->visitor = 0;
}

static void check(node *self)
{
    require(!self->buffer || strcmp(self->buffer, "buffer") == 0);
    for (int i = 0; i < ITEMS; i++)
        if (self->items[i] && enter(self->items[i]))
            leave(self->items[i]);
}

node *node_new(node *parent)
{
    if (parent && !enter(parent))
        return NULL;
    node *self = calloc(1, sizeof *self);
    self->mark = ALIVE, self->references = 1, self->serial = ++serials;
    self->parent = parent, self->root = parent ? parent->root : self;
    free_order[self->serial % REMEMBERED] = 0;
    memcpy(self->data, "data", 5);
    alive++;
    if (parent)
        parent->children++, leave(parent);
    return self;
}

/* Even a failure leaves something to free, unless the status is negative. */
int node_open(node *parent, int status, node **made)
{
    if (status >= 0)
        *made = node_new(parent);
    return status;
}

void node_free(node *self)
{
    if (!enter(self))
        return;
    require(!self->children && !self->holders);
    check(self);
    if (self->sink)
        self->sink(self);
    for (int i = 0; i < ITEMS; i++)
        if (self->items[i])
            self->items[i]->holders--;
    if (self->parent)
        self->parent->children--;
    free_order[self->serial % REMEMBERED] = ++frees;
    leave(self);
    self->mark = 0;
    alive--;
    free(self);
}

int node_finish(node *self, int status) { return node_free(self), status; }

void node_free_in(node *root, node *self) { require(self->root == root), node_free(self); }

/* As realloc() may: the same address, as a new node. */
node *node_resize(node *self) { return node_use(self), self; }

node *node_ref(node *self) { return require(self->mark == ALIVE), self->references++, self; }

void node_unref(node *self)
{
    if (require(self->mark == ALIVE) && !--self->references)
        node_free(self);
}

int node_count(node *self) { return self->references; }

int node_get(node *self) { return self->depth; }

int node_use(node *self)
{
    if (enter(self))
        check(self), leave(self);
    return 7;
}

int node_use_two(node *one, node *other)
{
    if (enter(one)) {
        if (other)
            node_use(other);
        leave(one);
    }
    return other != NULL;
}

int node_call(node *self, int (*function)(node *))
{
    if (!enter(self))
        return 0;
    int result = function(self);
    if (require(self->mark == ALIVE))
        leave(self);
    return result;
}

/* An address inside the node, which no function takes. */
node *node_part(node *self) { return node_use(self), (node *)&self->part; }
node *node_parent(node *self) { return node_use(self), self->parent; }
char *node_data(node *self) { return node_use(self), self->data; }

void node_measure(node *self, int *width, double *height)
{
    node_use(self), *width = 3, *height = 4.5;
}

static int replace(node *self, node *old, node *item)
{
    int i = 0;
    if (!enter(self))
        return 1;
    while (i < ITEMS && self->items[i] != old)
        i++;
    if (i < ITEMS) {
        self->items[i] = item;
        (item ? item : old)->holders += item ? 1 : -1;
    }
    leave(self);
    return i == ITEMS;
}

/* These two fail if there is no room, or no such item. */
int node_hold(node *self, node *item) { return replace(self, NULL, item); }
int node_let_go(node *self, node *item) { return replace(self, item, NULL); }

void node_set_buffer(node *self, char *buffer) { node_use(self), self->buffer = buffer; }
void node_set_sink(node *self, int (*sink)(node *)) { node_use(self), self->sink = sink; }

/* As cheap as functions can be, for the benchmarks. */
void *block_new(void) { return malloc(16); }
int block_get(void *block) { return block != NULL; }
void block_free(void *block) { free(block); }
