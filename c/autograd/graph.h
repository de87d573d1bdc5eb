/* Floor 3: the graph's nodes, what they save, and the layers that are running. */
#ifndef POBJ_AUTOGRAD_GRAPH_H
#define POBJ_AUTOGRAD_GRAPH_H

#include "tensors.h"

/* ---- node.c ---- */

typedef struct Op Op; /* of the floor above; a node only points at it */

typedef struct {
    pobj_field target; /* empty for a layer's stopped input */
    uint32_t index;    /* of the target's output */
    uint32_t position; /* among an op's arguments, or a layer's inputs */
} input_edge;

enum { NOT_AN_OUTPUT = -1 };

typedef struct {
    pobj_field tensor; /* weak or empty for an output, which would otherwise be a cycle */
    pobj_field storage;
    uint32_t version;
    int32_t output : 25; /* which of the node's outputs it is, or NOT_AN_OUTPUT */
    int32_t source : 7;  /* what an op's rules call it: a position, or SOURCE_RESULT */
} saved_tensor;

enum { NODE_READY, NODE_RUNNING, NODE_SPENT };

/* What op_node and layer_node begin with. Inputs and outputs are set once, before any tensor refers
 * to the node, and read with no lock. The saved tensors and the state are under the lock. */
typedef struct {
    pobj_object head;
    input_edge *inputs;
    saved_tensor *saved;
    char *outputs; /* geometries, all with the same room */
    moment made;
    uint32_t input_count, saved_count, output_count;
    uint8_t output_room, state;
    bool is_op;
    _Atomic uint8_t options;
} graph_node;

/* Its inputs, saved tensors and output lie behind it, in the same block. */
typedef struct {
    graph_node node;
    Op *op;
    uint32_t
        operand_count; /* its arguments up to the last that is a tensor or could have a gradient */
    PyObject *constants; /* the arguments that are not tensors; under the lock */
} op_node;

/* One input of a layer, as it was when the call began. */
typedef struct {
    /* NULL if it had none, or in no_grad(). A weak reference that is never upgraded: it keeps the
     * counters readable, and not the data, so a write is noticed even if the input is released. */
    graph_storage *storage;
    uint32_t version;
    bool stale; /* it is stopped, but holds values that have a history elsewhere */
} layer_input;

/* Python creates it as a context. Its arrays are blocks of their own, and `given` lies in that of
 * the inputs. */
typedef struct {
    graph_node node;
    layer_input *given;
} layer_node;

/* NULL for a layer. */
static inline op_node *as_op(const graph_node *node)
{
    return node->is_op ? (op_node *)node : NULL;
}

enum { NODE_KEEPS_DTYPE = 1, NODE_REUSABLE = 2, NODE_DISTRIBUTED = 4 };

extern const pobj_type *node_type;
int node_setup(void);

/* NULL for a leaf, or for NULL. */
static inline graph_node *as_node(pobj_object *object)
{
    return pobj_type_of(object) == node_type ? (graph_node *)object : NULL;
}

static inline pobj_geometry *output_geometry(const graph_node *node, size_t index)
{
    return (pobj_geometry *)(node->outputs + index * pobj_geometry_size(node->output_room));
}

/* The target never changes, so it needs no lock. But the collector's mirror marks the edge. */
static inline pobj_object *target_of_input(const input_edge *edge)
{
    return pobj_edge_target((pobj_field){
        atomic_load_explicit((_Atomic uintptr_t *)&edge->target, memory_order_relaxed)});
}

static inline origin origin_of_input(const input_edge *edge)
{
    return (origin){target_of_input(edge), edge->index};
}

/* Before running a node: -1 with the error about retain_graph if its saved tensors are gone. */
int claim_node(graph_node *node, bool retain);
/* After it: frees the saved tensors, or gives the claim up if the node failed. */
void settle_node(graph_node *node, bool retain, bool succeeded);
/* NULL with an error unless this is a node; or a layer's, and the values a tuple that it can take.
 */
graph_node *node_of(PyObject *self);
layer_node *layer_of(PyObject *self, PyObject *values);
PyObject *fail_as_used_twice(void);

static inline bool was_written(const layer_input *input)
{
    return input->storage && atomic_load(&input->storage->base.version) != input->version;
}

/* Owned copies of the saved records, in `local` if they fit, else malloc'd; and the constants. */
saved_tensor *copy_saved(graph_node *node, saved_tensor *local, size_t room, uint32_t *count,
                         PyObject **constants);
/* Under the lock, for records that have just left their node; see pobj_edge_swap. */
void touch_saved(saved_tensor *records, uint32_t count);
void drop_saved(saved_tensor *records, uint32_t count);

/* ---- origins.c ---- */

/* (wrapper, index), or None. */
PyObject *origin_to_python(origin from);
/* The reverse, borrowing from the wrapper. */
int origin_from_python(PyObject *value, origin *from);
/* The shape, dtype and layout that a gradient must have there. */
const pobj_geometry *geometry_at(origin from);
/* A new tensor. The storage may be NULL. */
PyObject *tensor_with_origin(graph_storage *storage, const pobj_geometry *geometry, origin from);

/* ---- saved.c ---- */

/* -1 with the error about a write, unless the storage is at that version. */
int check_version(graph_node *node, graph_storage *storage, uint32_t saved_version);
/* The tensor that a record stands for. If it was released, it is refilled or else aliased. */
PyObject *restore_saved(graph_node *node, const saved_tensor *record, bool refilling);
/* Makes the records of one tensor stand for another, which has the same geometry. */
void replace_saved(graph_node *node, graph_tensor *old, graph_tensor *alias);
/* Where the node saved one of its outputs, it must now hold it weakly. */
void weaken_saved_outputs(graph_node *node);
/* Gives the records of an output, which was changed in place, its present version. */
void renew_saved(graph_node *node, uint32_t output, graph_storage *storage);
/* Methods of NodeBase, described in _native.pyi. */
PyObject *node_save(PyObject *self, PyObject *values);
PyObject *node_restore(PyObject *self, PyObject *refilling);
PyObject *node_unsave(PyObject *self, PyObject *value);

/* ---- running.c ---- */

extern PyMethodDef running_functions[];
/* function(context, *args, **kwargs), as the layer's forward, which is not recorded, or its
 * backward. kwargs may be NULL. */
PyObject *call_layer(PyObject *layer, bool forward, PyObject *function, PyObject *context,
                     PyObject *args, PyObject *kwargs);

#endif
