/* One backward pass, as an iterator.
 *
 * It keeps the gradients that are on their way, as arrays unless they need a history or a layout.
 * It runs ops and layers, and collects the leaves' gradients, when nothing else is asked of them.
 * A vertex with extras (hooks, packed tensors and so on), or whose gradient grad() wants, it yields
 * to the engine in Python, which calls take(), and then run() and give() if the node is to run.
 *
 * Sweeps on other threads share only the nodes, which each claims before it runs them. */
#include "passes.h"

enum { FEW = 8 };

typedef struct {
    PyObject_HEAD
    plan graph;
    origin *roots; /* owned */
    size_t root_count, seeded, position;
    PyObject **slots;
    PyObject *results; /* a list for pairs of a leaf and its gradient, or NULL to yield each leaf */
    uint32_t current;  /* the vertex that Python has, or NO_VERTEX */
    bool claimed, retain, on_tensors, yield_all;
    _Atomic bool busy;
} Sweep;

static PyObject *run_layer_name;

int sweep_setup(void)
{
    return (run_layer_name = PyUnicode_InternFromString("_run_layer")) ? 0 : -1;
}

static graph_node *current_node(Sweep *sweep)
{
    return (graph_node *)sweep->graph.vertices[sweep->current].object;
}

static bool is_distributed(graph_node *node)
{
    return atomic_load(&node->options) & NODE_DISTRIBUTED;
}

static void settle_current(Sweep *sweep, bool succeeded)
{
    if (sweep->claimed)
        settle_node(current_node(sweep), sweep->retain, succeeded);
    sweep->claimed = false;
    sweep->current = NO_VERTEX;
}

static void close_sweep(Sweep *sweep)
{
    settle_current(sweep, false);
    for (size_t i = 0; sweep->slots && i < sweep->graph.slot_count; i++)
        Py_CLEAR(sweep->slots[i]);
    free(sweep->slots);
    sweep->slots = NULL;
    free_plan(&sweep->graph);
    while (sweep->root_count)
        pobj_release(sweep->roots[--sweep->root_count].target);
    free(sweep->roots);
    sweep->roots = NULL;
    Py_CLEAR(sweep->results);
}

/* Consumes a gradient, and gives one of the shape, dtype and kind that belongs at `to`. */
static PyObject *conform(Sweep *sweep, PyObject *grad, origin to)
{
    const pobj_geometry *geometry = geometry_at(to);
    bool as_array_here = !sweep->on_tensors && !layout_of(geometry);
    graph_tensor *tensor = PyArray_CheckExact(grad) ? NULL : as_tensor(grad);
    if (as_array_here && tensor && checked_tensor(grad) && !layout_of(geometry_of(tensor))) {
        Py_SETREF(grad, array_of_tensor(grad));
    } else if (!tensor) {
        grad = (PyObject *)as_array(grad);
    }
    if (!grad || PyErr_Occurred()) {
        Py_XDECREF(grad);
        return NULL;
    }
    if (as_array_here && PyArray_CheckExact(grad) && array_fits((PyArrayObject *)grad, geometry) &&
        is_floating(geometry->dtype))
        return grad;
    bool keep = pobj_type_of(to.target) == node_type &&
                (atomic_load(&((graph_node *)to.target)->options) & NODE_KEEPS_DTYPE);
    PyObject *args[] = {grad, shape_of(geometry),
                        keep ? Py_None : (PyObject *)descr_of(geometry->dtype & ~POBJ_SWAPPED),
                        layout_or_none(geometry), as_array_here ? Py_False : Py_True};
    PyObject *result = args[1] ? call_policy(POLICY_CONFORM, args, 5) : NULL;
    Py_XDECREF(args[1]);
    Py_DECREF(grad);
    return as_array_here ? (PyObject *)as_array(result) : result;
}

/* Consumes grad. */
static int deliver(Sweep *sweep, uint32_t index, origin to, PyObject *grad)
{
    PyObject **slot = &sweep->slots[sweep->graph.vertices[index].first_slot + to.index];
    if (!(grad = conform(sweep, grad, to)))
        return -1;
    if (!*slot) {
        *slot = grad;
        return 0;
    }
    bool on_arrays = PyArray_CheckExact(grad);
    bool in_place = on_arrays && is_exclusive(*slot) &&
                    PyArray_DESCR((PyArrayObject *)grad) == PyArray_DESCR((PyArrayObject *)*slot);
    PyObject *sum = (in_place ? PyNumber_InPlaceAdd : PyNumber_Add)(*slot, grad);
    Py_DECREF(grad);
    Py_SETREF(*slot, on_arrays ? (PyObject *)as_array(sum) : sum);
    return *slot ? 0 : -1;
}

static const uint32_t *current_edges(Sweep *sweep)
{
    return sweep->graph.edges + sweep->graph.vertices[sweep->current].first_edge;
}

/* Consumes the gradients, one or NULL for each input, also if status says that making them failed.
 */
static int pass_on(Sweep *sweep, PyObject **grads, int status)
{
    graph_node *node = current_node(sweep);
    const uint32_t *edges = current_edges(sweep);
    for (uint32_t i = 0; i < node->input_count; i++) {
        if (grads[i] && status == 0 && edges[i] != NO_VERTEX)
            status = deliver(sweep, edges[i], origin_of_input(&node->inputs[i]), grads[i]);
        else
            Py_XDECREF(grads[i]);
    }
    settle_current(sweep, status == 0);
    return status;
}

static PyObject **empty_grads(uint32_t count, PyObject **local)
{
    PyObject **grads = count <= FEW ? memset(local, 0, FEW * sizeof *local)
                                    : pobj_alloc_zeroed(count, sizeof *grads);
    return grads ? grads : (PyObject **)PyErr_NoMemory();
}

/* Runs the current node, an op, and consumes its gradient. */
static int run_on_arrays(Sweep *sweep, PyObject **slot)
{
    graph_node *node = current_node(sweep);
    PyObject *local[FEW], **grads = empty_grads(node->input_count, local);
    if (!grads)
        return -1;
    int status = *slot ? run_rules(node, *slot, NULL, current_edges(sweep), grads) : 0;
    Py_CLEAR(*slot); /* first, so that a rule that returned it passes it on unshared */
    status = pass_on(sweep, grads, status);
    if (grads != local)
        free(grads);
    return status;
}

/* Consumes a slot's value. An exclusive tensor shares its data with nothing. */
static PyObject *slot_to_tensor(PyObject *value, bool exclusive)
{
    if (!PyArray_CheckExact(value)) {
        if (exclusive)
            Py_SETREF(value, PyObject_CallMethod(value, "clone", NULL));
        return value;
    }
    if (exclusive && !is_exclusive(value))
        Py_SETREF(value, copy_in_c_order((PyArrayObject *)value));
    if (value)
        Py_SETREF(value, finish_tensor(new_result((PyArrayObject *)value, NULL, 0, true)));
    return value;
}

static PyObject *take(Sweep *sweep, PyObject *exclusive)
{
    if (sweep->current == NO_VERTEX)
        return PyErr_Format(PyExc_RuntimeError, "the sweep is at no vertex");
    const vertex *at = &sweep->graph.vertices[sweep->current];
    uint32_t count = pobj_type_of(at->object) == node_type ? current_node(sweep)->output_count : 1;
    PyObject *grads = PyList_New(count);
    for (uint32_t i = 0; grads && i < count; i++) {
        PyObject *value = sweep->slots[at->first_slot + i];
        sweep->slots[at->first_slot + i] = NULL;
        if ((value = value ? slot_to_tensor(value, exclusive == Py_True) : Py_None))
            PyList_SET_ITEM(grads, i, value);
        else
            Py_CLEAR(grads);
    }
    return grads;
}

static PyObject *run(Sweep *sweep, PyObject *args)
{
    PyObject *gradient, *saved;
    if (!PyArg_ParseTuple(args, "OO", &gradient, &saved) || !checked_tensor(gradient))
        return NULL;
    if (!sweep->claimed || !current_node(sweep)->is_op ||
        (saved != Py_None && !PyTuple_Check(saved)))
        return PyErr_Format(PyExc_RuntimeError, "the sweep is at no op that runs");
    graph_node *node = current_node(sweep);
    PyObject *local[FEW], **grads = empty_grads(node->input_count, local);
    if (!grads)
        return NULL;
    bool on_tensors =
        sweep->on_tensors || is_distributed(node) || geometry_of(as_tensor(gradient))->tagged;
    gradient = on_tensors ? Py_NewRef(gradient) : array_of_tensor(gradient);
    saved = saved == Py_None ? NULL : saved;
    int status = gradient ? run_rules(node, gradient, saved, current_edges(sweep), grads) : -1;
    Py_XDECREF(gradient);
    PyObject *result = status < 0 ? NULL : PyList_New(node->input_count);
    for (uint32_t i = 0; i < node->input_count; i++) {
        if (result)
            PyList_SET_ITEM(result, i, grads[i] ? grads[i] : Py_None);
        else
            Py_XDECREF(grads[i]);
    }
    if (grads != local)
        free(grads);
    return result;
}

/* Empties the list, so that a gradient which nothing else holds need not be copied later. */
static PyObject *give(Sweep *sweep, PyObject *list)
{
    if (!sweep->claimed || !PyList_Check(list))
        return PyErr_Format(PyExc_RuntimeError, "the sweep is at no node that runs");
    uint32_t count = current_node(sweep)->input_count;
    PyObject *local[FEW], **grads = empty_grads(count, local);
    if (!grads)
        return NULL;
    int status = 0;
    for (uint32_t i = 0; i < count && i < PyList_GET_SIZE(list) && status == 0; i++) {
        if (!(grads[i] = PyList_GetItemRef(list, i)))
            status = -1;
        else if (grads[i] == Py_None)
            grads[i] = NULL;
    }
    status = pass_on(sweep, grads, status < 0 ? status : PyList_Clear(list));
    if (grads != local)
        free(grads);
    return status < 0 ? NULL : Py_None;
}

/* Asks one of the two policies. -1 with an exception. */
static int has_extras(int which, PyObject *wrapper)
{
    PyObject *extras = call_policy(which, &wrapper, 1);
    if (!extras)
        return -1;
    bool several = PyTuple_Check(extras), found = !several && extras != Py_None;
    for (Py_ssize_t i = 0; several && i < PyTuple_GET_SIZE(extras); i++)
        found |= PyTuple_GET_ITEM(extras, i) != Py_None;
    Py_DECREF(extras);
    return found;
}

static int run_layer(Sweep *sweep, PyObject *context)
{
    PyObject *grads = take(sweep, Py_True);
    if (grads)
        Py_SETREF(grads, PyObject_CallMethodOneArg(context, run_layer_name, grads));
    int status = grads && give(sweep, grads) ? 0 : -1;
    Py_XDECREF(grads);
    return status;
}

static int collect_leaf(Sweep *sweep, PyObject *leaf, PyObject **slot)
{
    if (!is_tracked(as_tensor(leaf))) /* it has been stopped since the graph was recorded */
        return 0;
    PyObject *grad = *slot;
    *slot = NULL;
    PyObject *pair = (grad = slot_to_tensor(grad, true)) ? PyTuple_Pack(2, leaf, grad) : NULL;
    int status = pair ? PyList_Append(sweep->results, pair) : -1;
    Py_XDECREF(pair);
    Py_XDECREF(grad);
    return status;
}

/* Deals with the current vertex. None if it has, or the vertex's wrapper if Python must. */
static PyObject *visit(Sweep *sweep, const vertex *at, bool has_grad, bool wanted)
{
    graph_node *node = as_node(at->object);
    PyObject **slot = &sweep->slots[at->first_slot];
    bool plain = node ? at->runs && !wanted && !sweep->yield_all : sweep->results != NULL;
    if (node && node->is_op) { /* only a wrapper can have extras, and most have none */
        if (!plain || is_distributed(node) || sweep->on_tensors ||
            (pobj_word(at->object) & POBJ_WRAPPED))
            return pobj_wrap(at->object);
        return run_on_arrays(sweep, slot) < 0 ? NULL : Py_None;
    }
    PyObject *wrapper = pobj_wrap(at->object);
    if (!wrapper || !plain || !has_grad)
        return wrapper;
    int status = has_extras(node ? POLICY_LAYER_EXTRAS : POLICY_LEAF_EXTRAS, wrapper);
    if (status > 0)
        return wrapper;
    if (status == 0)
        status = node ? run_layer(sweep, wrapper) : collect_leaf(sweep, wrapper, slot);
    Py_DECREF(wrapper);
    return status < 0 ? NULL : Py_None;
}

static PyObject *advance(Sweep *sweep, PyObject *Py_UNUSED(ignored))
{
    settle_current(sweep, false);
    while (sweep->position < sweep->graph.size) {
        uint32_t index = sweep->graph.order[sweep->position++];
        const vertex *at = &sweep->graph.vertices[index];
        graph_node *node = as_node(at->object);
        bool has_grad = false, wanted = false;
        for (uint32_t i = 0; i < (node ? node->output_count : 1); i++) {
            has_grad |= sweep->slots[at->first_slot + i] != NULL;
            wanted |= (sweep->graph.marks[at->first_slot + i] & SLOT_WANTED) != 0;
        }
        if (!has_grad && !at->runs)
            continue;
        if (at->runs && claim_node(node, sweep->retain) < 0)
            return NULL;
        sweep->current = index;
        sweep->claimed = at->runs;
        PyObject *left = visit(sweep, at, has_grad, wanted);
        if (left != Py_None)
            return left ? Py_BuildValue("NO", left, at->runs ? Py_True : Py_False) : NULL;
        if (sweep->position % 1024 == 0 && PyErr_CheckSignals() < 0)
            return NULL;
    }
    return NULL;
}

/* Gives up the claim on the current node, or takes it again: its hooks may differentiate it. */
static PyObject *hold(Sweep *sweep, PyObject *flag)
{
    if (sweep->current == NO_VERTEX || !sweep->graph.vertices[sweep->current].runs ||
        sweep->claimed == (flag == Py_True))
        return PyErr_Format(PyExc_RuntimeError, "the sweep is at no node to claim or let go");
    if (sweep->claimed)
        settle_node(current_node(sweep), sweep->retain, false);
    else if (claim_node(current_node(sweep), sweep->retain) < 0)
        return NULL;
    sweep->claimed = !sweep->claimed;
    Py_RETURN_NONE;
}

static PyObject *seed(Sweep *sweep, PyObject *grad)
{
    size_t i = sweep->seeded++;
    if (i >= sweep->root_count)
        return PyErr_Format(PyExc_IndexError, "no such root");
    origin root = sweep->roots[i];
    uint32_t index = root.target ? find_vertex(&sweep->graph, root.target) : NO_VERTEX;
    if (index == NO_VERTEX ||
        (sweep->graph.marks[sweep->graph.vertices[index].first_slot + root.index] & SLOT_BLOCKED))
        Py_RETURN_NONE;
    return deliver(sweep, index, root, Py_NewRef(grad)) < 0 ? NULL : Py_None;
}

static PyObject *reaches(Sweep *sweep, PyObject *value)
{
    origin to;
    if (origin_from_python(value, &to) < 0)
        return NULL;
    uint32_t index = to.target ? find_vertex(&sweep->graph, to.target) : NO_VERTEX;
    return PyBool_FromLong(
        index != NO_VERTEX &&
        (sweep->graph.marks[sweep->graph.vertices[index].first_slot + to.index] & SLOT_REACHED));
}

static PyObject *finish(Sweep *sweep, PyObject *Py_UNUSED(ignored))
{
    close_sweep(sweep);
    Py_RETURN_NONE;
}

/* Rules and hooks run inside these calls, and could reach the sweep through a frame. */
static PyObject *alone(PyObject *(*step)(Sweep *, PyObject *), PyObject *self, PyObject *arg)
{
    Sweep *sweep = (Sweep *)self;
    if (atomic_exchange(&sweep->busy, true))
        return PyErr_Format(PyExc_RuntimeError, "the sweep is already running");
    PyObject *result = step(sweep, arg);
    atomic_store_explicit(&sweep->busy, false, memory_order_release); /* pairs with the exchange */
    return result;
}

static PyObject *sweep_next(PyObject *self) { return alone(advance, self, NULL); }

// clang-format off
#define ALONE(step)                                                                                \
    static PyObject *sweep_##step(PyObject *self, PyObject *arg) { return alone(step, self, arg); }
ALONE(take)
ALONE(run)
ALONE(give)
ALONE(hold)
ALONE(seed)
ALONE(reaches)
ALONE(finish)
// clang-format on

static int start(Sweep *sweep, PyObject *outputs, PyObject *wanted, PyObject *blocked)
{
    size_t count = (size_t)PyTuple_GET_SIZE(outputs);
    if (!(sweep->roots = pobj_alloc((count + 1) * sizeof(origin)))) {
        PyErr_NoMemory();
        return -1;
    }
    while (sweep->root_count < count) {
        snapshot shot;
        if (take_snapshot(PyTuple_GET_ITEM(outputs, (Py_ssize_t)sweep->root_count), WITH_ORIGIN,
                          &shot) < 0)
            return -1;
        sweep->roots[sweep->root_count++] = shot.from;
        pobj_release((pobj_object *)shot.storage);
    }
    if (make_plan(&sweep->graph, sweep->roots, count, wanted, blocked) < 0)
        return -1;
    if (!(sweep->slots = pobj_alloc_zeroed(sweep->graph.slot_count + 1, sizeof(PyObject *))))
        PyErr_NoMemory();
    return sweep->slots ? 0 : -1;
}

/* _native.pyi describes the arguments. The flags are bools. */
static PyObject *begin_sweep(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (!check_count("begin_sweep", count, 8))
        return NULL;
    PyObject *outputs = args[0], *wanted = args[1], *blocked = args[2], *results = args[7];
    if (!PyTuple_Check(outputs) || (wanted != Py_None && !PyTuple_Check(wanted)) ||
        !PyTuple_Check(blocked) || (results != Py_None && !PyList_Check(results)))
        return PyErr_Format(PyExc_TypeError,
                            "begin_sweep() takes three tuples, four flags and a list");
    Sweep *sweep = (Sweep *)PyType_GenericAlloc(&Sweep_Type, 0);
    if (!sweep)
        return NULL;
    sweep->current = NO_VERTEX;
    sweep->retain = args[3] == Py_True;
    sweep->on_tensors = args[4] == Py_True;
    sweep->yield_all = args[5] == Py_True;
    sweep->graph.leaves_early = args[6] == Py_True;
    sweep->results = results == Py_None || sweep->graph.leaves_early ? NULL : Py_NewRef(results);
    if (start(sweep, outputs, wanted, blocked) < 0)
        Py_CLEAR(sweep);
    return (PyObject *)sweep;
}

static void sweep_dealloc(PyObject *self)
{
    close_sweep((Sweep *)self);
    PyObject_Free(self);
}

static PyMethodDef sweep_methods[] = {
    {"seed", sweep_seed, METH_O, NULL},         {"reaches", sweep_reaches, METH_O, NULL},
    {"take", sweep_take, METH_O, NULL},         {"run", sweep_run, METH_VARARGS, NULL},
    {"give", sweep_give, METH_O, NULL},         {"hold", sweep_hold, METH_O, NULL},
    {"close", sweep_finish, METH_NOARGS, NULL}, {0},
};

PyTypeObject Sweep_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve.tensor._native.Sweep",
    .tp_basicsize = sizeof(Sweep),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = sweep_next,
    .tp_methods = sweep_methods,
    .tp_dealloc = sweep_dealloc,
};

PyMethodDef sweep_functions[] = {
    {"begin_sweep", AS_METHOD(begin_sweep), METH_FASTCALL, NULL},
    {0},
};
