/* Floor 5: backward passes, and the writes by which they and users change a tensor. */
#ifndef POBJ_AUTOGRAD_PASSES_H
#define POBJ_AUTOGRAD_PASSES_H

#include "calls.h"

/* ---- writes.c ---- */

extern PyMethodDef write_functions[];
int set_grad(PyObject *self, PyObject *value);

/* ---- plan.c, sweep.c ---- */

typedef struct {
    pobj_object *object; /* a node or a leaf; the roots keep it alive */
    uint32_t first_slot; /* its outputs' gradients, in the sweep's array */
    uint32_t first_edge; /* its inputs' vertices, in plan.edges */
    uint32_t waiting;
    bool reached; /* a gradient can arrive here */
    bool runs;    /* and one of its inputs needs what it would compute */
} vertex;

enum { SLOT_BLOCKED = 1, SLOT_WANTED = 2, SLOT_REACHED = 4 };

typedef struct {
    vertex *vertices;
    uint32_t *edges; /* NO_VERTEX where no gradient is needed */
    uint32_t *order, *table;
    uint8_t *marks;    /* for each slot; in the block of `order` */
    bool leaves_early; /* each leaf comes as soon as its gradient is complete, and not last */
    size_t size, capacity, edge_count, edge_capacity, slot_count, table_size;
} plan;

/* Finds what the roots depend on, short of `blocked`, and orders it: nodes, then leaves. With
 * `wanted`, only what leads to one of those is needed.
 * Both are tuples of origins as Python sees them; `wanted` may be None. */
int make_plan(plan *graph, const origin *roots, size_t root_count, PyObject *wanted,
              PyObject *blocked);
uint32_t find_vertex(const plan *graph, const pobj_object *object);
void free_plan(plan *graph);

extern PyTypeObject Sweep_Type;
extern PyMethodDef sweep_functions[];
int sweep_setup(void);

#endif
