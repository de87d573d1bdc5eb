/* What the two halves of the probe share. */
#ifndef PROBE_H
#define PROBE_H

#include <pyobjpreserve.h>

enum { MAX_ARGUMENTS = 4 };

typedef union {
    intptr_t number;
    pobj_object *object;
} argument;

typedef struct {
    const char *name;
    intptr_t (*run)(const argument *);
} operation;

extern const operation operations[]; /* ended by a NULL name */

/* Declares probe.Node. NULL on failure. */
const pobj_type *declare_node(void);
const pobj_type *declare_tenant(void);

#endif
