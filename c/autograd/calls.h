/* Floor 4: the two kinds of call that record a node, ops and layers. */
#ifndef POBJ_AUTOGRAD_CALLS_H
#define POBJ_AUTOGRAD_CALLS_H

#include "graph.h"

/* ---- op.c ---- */

/* SOURCE_SPARE is the gradient itself if the rule may write over it, and otherwise None. */
enum { SOURCE_RESULT = -1, SOURCE_POSITION = -2, SOURCE_SPARE = -3, MAX_SOURCES = 8 };

/* One derivative rule: function(gradient, *sources), each an argument's position or a SOURCE. */
typedef struct {
    PyObject *function; /* NULL if that argument has no gradient */
    int count, sources[MAX_SOURCES];
} rule;

/* Ops live as long as the process, so nodes refer to them without counting. */
struct Op {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *name, *forward, *specs;
    small_loops loops; /* of forward */
    bool variadic;     /* the last rule serves all further arguments */
    Py_ssize_t rule_count;
    rule *rules;
};

extern PyTypeObject Op_Type;
/* NULL if there is none. */
const rule *rule_at(const Op *op, size_t position);
/* At least one of the arguments is a tensor. */
PyObject *apply_op(Op *op, PyObject *const *args, size_t count);

/* ---- derivatives.c ---- */

#define NO_VERTEX UINT32_MAX

/* Runs an op's rules for the inputs whose edge is not NO_VERTEX, filling grads. The gradient is an
 * array or a tensor, as the rules' sources then are. `saved`, a tuple, may replace the saved ones.
 */
int run_rules(graph_node *node, PyObject *gradient, PyObject *saved, const uint32_t *edges,
              PyObject **grads);

/* ---- inputs.c, commit.c ---- */

/* Methods of NodeBase, described in _native.pyi. */
PyObject *node_link(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *node_fits(PyObject *self, PyObject *args);
PyObject *node_accept(PyObject *self, PyObject *returned);
PyObject *node_commit(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *node_is_fresh(PyObject *self, PyObject *value);
PyObject *node_commit_plain(PyObject *self, PyObject *result);

#endif
