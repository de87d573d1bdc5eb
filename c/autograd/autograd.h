/* The native half of pyobjpreserve.tensor: making results, recording nodes, saving tensors and
 * ordering a backward pass. The rules and the policy are in Python, and reached through `policy`.
 * Everything here needs an attached thread. */
#ifndef POBJ_AUTOGRAD_H
#define POBJ_AUTOGRAD_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pyobjpreserve_unstable.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL pobj_numpy_api
#ifndef POBJ_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

/* For PyMethodDef entries whose function has another signature than PyCFunction. */
#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* The native object of a wrapper whose type is exactly that one; else NULL. Borrowed. */
static inline pobj_object *native_if(PyObject *value, const pobj_type *type)
{
    bool is_wrapper = pobj_has_layout(value, pobj_unstable->wrapper_type);
    return is_wrapper && pobj_exact_type(pobj_native_of(value)) == type ? pobj_native_of(value)
                                                                        : NULL;
}

/* ---- module.c ---- */

enum {
    POLICY_CONFORM,
    POLICY_DISPATCH,
    POLICY_READ,
    POLICY_RECORDED,
    POLICY_CHANGED,
    POLICY_STALE,
    POLICY_COUNT
};
/* Calls one of the functions that Python installed; see _native.pyi. */
PyObject *call_policy(int which, PyObject *const *args, size_t count);
/* The same for one that returns an exception, which is raised. */
void raise_policy(int which, PyObject *const *args, size_t count);
bool check_count(const char *name, Py_ssize_t given, Py_ssize_t expected);

/* ---- mode.c ---- */

typedef struct {
    bool grad;    /* ops are recorded */
    bool watched; /* Python wants to hear of every read and every op */
} mode_flags;

extern PyTypeObject Mode_Type, GradSwitch_Type;
extern PyMethodDef mode_functions[];
int mode_setup(void);
int read_mode(mode_flags *flags);
/* Tells Python, if it is watching, that a tensor's data is being read: as values that may go
 * anywhere, or only for an op, an alias or a saved record. */
enum { READ_TRACEABLY, READ_AS_VALUES };
int report_read(PyObject *tensor, int how);
/* Calls a function with recording on or off, and then puts that back whatever happens. The keywords
 * are a dict, the names of a vectorcall, or NULL. */
PyObject *call_in_mode(bool grad, PyObject *function, PyObject *const *args, size_t count,
                       PyObject *keywords);
/* The class of this thread's innermost layer, borrowed from its call; or NULL. */
extern POBJ_THREAD_LOCAL PyObject *running_layer;

/* ---- running.c ---- */

extern PyMethodDef running_functions[];
/* function(context, *args, **kwargs), as the layer's forward, which is not recorded, or its
 * backward. kwargs may be NULL. */
PyObject *call_layer(PyObject *layer, bool forward, PyObject *function, PyObject *context,
                     PyObject *args, PyObject *kwargs);

/* ---- arrays.c ---- */

typedef union {
    pobj_geometry geometry;
    char room[sizeof(pobj_geometry) + 2 * (POBJ_MAX_DIMS + 1) * sizeof(int64_t)];
} geometry_buffer;

int arrays_setup(void);
/* Borrowed. */
PyArray_Descr *descr_of(int dtype);
/* Consumes a NumPy array or scalar, and gives an array. NULL passes through. */
PyArrayObject *as_array(PyObject *value);
/* -1 if a tensor cannot have the array's. */
int dtype_of(PyArrayObject *array);
/* Whether this is an array in C order, whose memory only the caller's one reference leads to. */
bool is_exclusive(PyObject *value);
/* Whether an array has the geometry's shape and dtype. */
bool array_fits(PyArrayObject *array, const pobj_geometry *geometry);
/* Fills in where the array lies in storage. The geometry has room for its axes. */
void describe_array(pobj_geometry *geometry, PyArrayObject *array, const pobj_storage *storage);
bool storage_contains(const pobj_storage *storage, PyArrayObject *array);
/* Owned. A storage that holds the array, which no code but ours may be able to reshape. */
pobj_storage *storage_adopt(PyArrayObject *array);
/* The elements as an array, for our own code only. */
PyObject *array_of(pobj_storage *storage, const pobj_geometry *geometry);
/* The elements as an array that refers to nothing but the Storage. */
PyObject *export_array(pobj_storage *storage, const pobj_geometry *geometry, bool writable);
/* As users see it: global if the tensor is distributed. */
PyObject *shape_of(const pobj_geometry *geometry);
/* Compares those. -1 with an exception. */
int same_shape(const pobj_geometry *a, const pobj_geometry *b);
extern PyTypeObject Shape_Type;
/* The same as a Shape. */
PyObject *public_shape_of(const pobj_geometry *geometry);
void copy_geometry(pobj_geometry *to, const pobj_geometry *from);

/* Borrowed. */
static inline PyObject *layout_or_none(const pobj_geometry *geometry)
{
    return geometry->distributed ? pobj_layout(geometry) : Py_None;
}

static inline bool is_floating(int dtype)
{
    dtype &= ~POBJ_SWAPPED;
    return dtype >= POBJ_FLOAT16 && dtype <= POBJ_LONGDOUBLE;
}

static inline bool is_complex(int dtype) { return (dtype & ~POBJ_SWAPPED) >= POBJ_COMPLEX64; }

/* ---- history.c: reading and making tensors ---- */

/* Where a gradient goes: one output of a node, or a leaf. */
typedef struct {
    pobj_object *target; /* NULL for nowhere */
    uint32_t index;
} origin;

enum { MAX_OUTPUTS = 1 << 24 };

/* A tensor at one moment. It owns storage and from.target. */
typedef struct {
    pobj_tensor *tensor;
    const pobj_geometry *geometry;
    pobj_storage *storage; /* NULL if released */
    origin from;
    uint32_t version, rewrites; /* the storage's */
    bool detached, guarded, stale;
} snapshot;

static inline pobj_tensor *as_tensor(PyObject *value)
{
    return (pobj_tensor *)native_if(value, pobj_unstable->tensor_type);
}

/* NULL with an exception unless value is an initialised tensor. */
pobj_tensor *checked_tensor(PyObject *value);
enum { WITH_DATA = 1, WITH_ORIGIN = 2, EVEN_IF_STALE = 4, EVEN_IF_STRANDED = 8 };
/* -1 with an exception if the data is wanted and released, or the history wanted and stale. */
int take_snapshot(PyObject *value, int wants, snapshot *shot);
void drop_snapshot(snapshot *shot);
/* array_of, for the data that a tensor has now. */
PyObject *array_of_tensor(PyObject *value);
/* The version to remember before reading data. A write in progress makes it one that is past. */
uint32_t settled_version(pobj_storage *storage);
bool try_write(pobj_storage *storage);
/* An unpublished tensor that takes over storage, which may be NULL. */
pobj_tensor *new_tensor(pobj_storage *storage, const pobj_geometry *geometry);
/* An unpublished tensor of the array: on the storage of one of the operands if it lies there. */
pobj_tensor *new_result(PyArrayObject *array, const snapshot *operands, size_t count, bool grad);
/* Marks an unpublished tensor as a view of source. */
void mark_view(pobj_tensor *tensor, const snapshot *source, bool grad);
/* Publishes and wraps. NULL passes through. */
PyObject *finish_tensor(pobj_tensor *tensor);
/* Takes over from.target. The caller locks a published tensor, and drops the edge it gets back. */
pobj_field put_origin(pobj_tensor *tensor, origin from);
/* (serial, time) */
static inline PyObject *moment_to_python(pobj_moment moment)
{
    return Py_BuildValue("Kd", (unsigned long long)moment.serial, moment.time);
}

/* (wrapper, index), or None. */
PyObject *origin_to_python(origin from);
/* The reverse, borrowing from the wrapper. */
int origin_from_python(PyObject *value, origin *from);
/* The shape, dtype and layout that a gradient must have there. */
const pobj_geometry *geometry_at(origin from);
void refill(pobj_tensor *tensor, pobj_storage *storage);

/* ---- tensor_base.c, storage.c, writes.c ---- */

extern PyTypeObject TensorBase_Type;
extern PyMethodDef tensor_functions[], storage_functions[], write_functions[];
extern PyBufferProcs tensor_buffer;
PyObject *tensor_export(PyObject *self, PyObject *writable);
int set_grad(PyObject *self, PyObject *value);

/* ---- op.c ---- */

/* SOURCE_SPARE is the gradient itself if the rule may write over it, and otherwise None. */
enum { SOURCE_RESULT = -1, SOURCE_POSITION = -2, SOURCE_SPARE = -3, MAX_SOURCES = 8 };

/* One derivative rule: function(gradient, *sources), each an argument's position or a SOURCE. */
typedef struct {
    PyObject *function; /* NULL if that argument has no gradient */
    int count, sources[MAX_SOURCES];
} rule;

/* Ops live as long as the process, so nodes refer to them without counting. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *name, *forward;
    bool variadic; /* the last rule serves all further arguments */
    Py_ssize_t rule_count;
    rule *rules;
} Op;

extern PyTypeObject Op_Type;
/* NULL if there is none. */
const rule *rule_at(const Op *op, size_t position);

/* ---- node.c, context.c, commit.c ---- */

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
    pobj_moment made;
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
    pobj_storage *storage;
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
extern PyTypeObject NodeBase_Type;

static inline pobj_geometry *output_geometry(const graph_node *node, size_t index)
{
    return (pobj_geometry *)(node->outputs + index * pobj_geometry_size(node->output_room));
}

static inline origin origin_of_input(const input_edge *edge)
{
    return (origin){pobj_target(edge->target), edge->index};
}

/* Before running a node: -1 with the error about retain_graph if its saved tensors are gone. */
int claim_node(graph_node *node, bool retain);
/* After it: frees the saved tensors, or gives the claim up if the node failed. */
void settle_node(graph_node *node, bool retain, bool succeeded);
/* Owned copies of the saved records, in `local` if they fit, else malloc'd; and the constants. */
saved_tensor *copy_saved(graph_node *node, saved_tensor *local, size_t room, uint32_t *count,
                         PyObject **constants);
/* Under the lock, for records that have just left their node; see pobj_edge_swap. */
void touch_saved(saved_tensor *records, uint32_t count);
void drop_saved(saved_tensor *records, uint32_t count);
int check_version(graph_node *node, pobj_storage *storage, uint32_t saved_version);
/* The tensor that a record stands for. If it was released, it is refilled or else aliased. */
PyObject *restore_saved(graph_node *node, const saved_tensor *record, bool refilling);
/* Runs an op's rules for the inputs whose edge is not NO_VERTEX, filling grads. The gradient is an
 * array or a tensor, as the rules' sources then are. `saved`, a tuple, may replace the saved ones.
 */
int run_rules(graph_node *node, PyObject *gradient, PyObject *saved, const uint32_t *edges,
              PyObject **grads);

/* NULL with an error unless this is a node; or a layer's, and the values a tuple that it can take.
 */
graph_node *node_of(PyObject *self);
layer_node *layer_of(PyObject *self, PyObject *values);
PyObject *fail_as_used_twice(void);

static inline bool was_written(const layer_input *input)
{
    return input->storage && atomic_load(&input->storage->version) != input->version;
}

/* Methods of NodeBase, described in _native.pyi. */
PyObject *node_commit(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *node_is_fresh(PyObject *self, PyObject *value);
PyObject *node_commit_plain(PyObject *self, PyObject *result);

/* ---- saved.c ---- */

/* Makes the records of one tensor stand for another, which has the same geometry. */
void replace_saved(graph_node *node, pobj_tensor *old, pobj_tensor *alias);
/* Where the node saved one of its outputs, it must now hold it weakly. */
void weaken_saved_outputs(graph_node *node);
/* Gives the records of an output, which was changed in place, its present version. */
void renew_saved(graph_node *node, uint32_t output, pobj_storage *storage);
/* Methods of NodeBase, described in _native.pyi. */
PyObject *node_save(PyObject *self, PyObject *values);
PyObject *node_restore(PyObject *self, PyObject *refilling);
PyObject *node_unsave(PyObject *self, PyObject *value);

/* ---- plan.c, sweep.c ---- */

#define NO_VERTEX UINT32_MAX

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
    uint8_t *marks;    /* for each slot */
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

#endif
