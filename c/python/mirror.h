/* The mirror's snapshot of the native graph: mirror.c makes and shows it, and cycles.c reads it to
 * free garbage in order. */
#ifndef POBJ_MIRROR_H
#define POBJ_MIRROR_H

#include "collector.h"

#define NO_RUN UINT32_MAX

/* The counted edges out of one object. */
typedef struct {
    pobj_object *object; /* only to compare: unless it is held or a target, it may be gone */
    uint32_t first, count : 31;
    uint32_t held : 1; /* the snapshot owns a reference to its wrapper */
} run;

/* An object with counted edges into it. Each of them owns a reference to its face. */
typedef struct {
    PyObject *face; /* its wrapper or its proxy; either begins as a pobj_wrapper does */
    uint32_t edges_in;
    uint32_t run;
} target;

/* An object's mirror_index is that of its target while it is POBJ_MIRRORED, and else of its run. */
typedef struct {
    run *runs;
    target *targets;
    uint32_t *edges; /* indexes of targets */
    size_t run_count, run_capacity, target_count, target_capacity, edge_count, edge_capacity;
    /* Unflags a target and drops the snapshot's references to it. It can run any code. */
    void (*let_go)(const target *item);
} snapshot;

/* Lets go of the targets that the collector cleared, which are those that still have a face. */
void free_garbage(const snapshot *graph, size_t count);

#endif
