/* A layer's inputs: linking them to its context before forward runs, and checking the gradients
 * that backward gives them.
 *
 * Python creates the context empty, and can show it to other threads. So the inputs are gathered
 * first and stored in one step, under the lock, which succeeds only once. */
#include "calls.h"

/* Whether Python must prepare this argument: a distributed tensor, or one of the containers. */
static bool needs_unpacking(PyObject *value, PyObject *containers)
{
    graph_tensor *tensor = as_tensor(value);
    if (tensor)
        return geometry_of(tensor) && layout_of(geometry_of(tensor));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(containers); i++) {
        PyObject *kind = PyTuple_GET_ITEM(containers, i);
        if (PyType_Check(kind) && PyObject_TypeCheck(value, (PyTypeObject *)kind))
            return true;
    }
    return false;
}

PyObject *node_link(PyObject *self, PyObject *const *args, Py_ssize_t arguments)
{
    mode_flags mode;
    layer_node *layer = check_count("_link", arguments, 2) ? layer_of(self, args[0]) : NULL;
    if (!layer || read_mode(&mode) < 0)
        return NULL;
    graph_node *node = &layer->node;
    PyObject *const *values = &PyTuple_GET_ITEM(args[0], 0);
    size_t size = (size_t)PyTuple_GET_SIZE(args[0]);
    bool only_if_plain = PyTuple_Check(args[1]);
    if (only_if_plain) {
        for (size_t i = 0; i < size; i++)
            if (needs_unpacking(values[i], args[1]))
                Py_RETURN_NONE;
        if (mode.watched)
            Py_RETURN_NONE;
    }
    uint32_t tensors = 0, count = 0;
    for (size_t i = 0; i < size; i++)
        tensors += as_tensor(values[i]) != NULL;
    input_edge *inputs = pobj_alloc(tensors * (sizeof *inputs + sizeof(layer_input)) + 1);
    if (!inputs)
        return PyErr_NoMemory();
    layer_input *given = (layer_input *)(inputs + tensors);
    bool tracked = false, ok = true;
    for (size_t i = 0; i < size && ok; i++) {
        snapshot shot;
        if (!as_tensor(values[i]) ||
            !(ok = take_snapshot(values[i], mode.grad ? WITH_ORIGIN | EVEN_IF_STRANDED : 0,
                                 &shot) == 0))
            continue;
        given[count] = (layer_input){mode.grad ? shot.storage : NULL, shot.version, shot.stale};
        pobj_weak_retain((pobj_object *)given[count].storage);
        inputs[count] = (input_edge){pobj_edge_adopt(shot.from.target), shot.from.index, count};
        count++;
        tracked |= shot.from.target != NULL;
        pobj_release((pobj_object *)shot.storage);
    }
    pobj_object_lock(&node->head);
    bool linked = ok && !node->inputs && !node->outputs;
    if (linked) {
        /* Python may have recorded nodes for the inputs; see first_wanted. */
        if (!only_if_plain)
            node->made = moment_now();
        layer->given = given;
        node->inputs = inputs;
        POBJ_FORK_ORDER();
        node->input_count = count;
    }
    pobj_object_unlock(&node->head);
    if (linked)
        return PyBool_FromLong(tracked);
    while (count--) {
        pobj_edge_drop(inputs[count].target);
        pobj_weak_release((pobj_object *)given[count].storage);
    }
    free(inputs);
    return ok ? fail_as_used_twice() : NULL;
}

static bool is_one_number(const pobj_geometry *geometry)
{
    return !geometry->ndim ||
           (geometry->ndim == 1 && geometry->dims[0] == 1 && !layout_of(geometry));
}

/* The rule for what a layer's backward may give an input that needs a gradient: None, or a tensor
 * of its shape, where () and (1,) serve for each other. -1 with an exception. */
static int gradient_fits(PyObject *value, origin to)
{
    graph_tensor *tensor = as_tensor(value);
    const pobj_geometry *given = tensor ? geometry_of(tensor) : NULL;
    const pobj_geometry *wanted = geometry_at(to);
    if (!given)
        return value == Py_None;
    return is_one_number(given) && is_one_number(wanted) ? true : same_shape(given, wanted);
}

static uint32_t input_count_of(graph_node *node)
{
    pobj_object_lock(&node->head);
    uint32_t count = node->input_count;
    pobj_object_unlock(&node->head);
    return count;
}

PyObject *node_fits(PyObject *self, PyObject *args)
{
    unsigned input;
    PyObject *value;
    graph_node *node = PyArg_ParseTuple(args, "IO", &input, &value) ? node_of(self) : NULL;
    if (!node)
        return NULL;
    if (input >= input_count_of(node) || !target_of_input(&node->inputs[input]))
        return PyErr_Format(PyExc_IndexError, "input %u needs no gradient", input);
    int fits = gradient_fits(value, origin_of_input(&node->inputs[input]));
    return fits < 0 ? NULL : PyBool_FromLong(fits);
}

/* What backward returned, as a list, if there is a gradient that fits for each input. Otherwise
 * None: Python knows the other forms, and words the errors. */
PyObject *node_accept(PyObject *self, PyObject *returned)
{
    graph_node *node = node_of(self);
    if (!node)
        return NULL;
    bool several = PyTuple_CheckExact(returned);
    PyObject *const *values = several ? &PyTuple_GET_ITEM(returned, 0) : &returned;
    Py_ssize_t count = several ? PyTuple_GET_SIZE(returned) : 1;
    int fits = count == input_count_of(node);
    for (Py_ssize_t i = 0; fits > 0 && i < count; i++) {
        origin to = origin_of_input(&node->inputs[i]);
        fits = to.target ? gradient_fits(values[i], to) : values[i] == Py_None;
    }
    PyObject *list = fits < 0 ? NULL : fits ? PyList_New(count) : Py_None;
    for (Py_ssize_t i = 0; fits && list && i < count; i++)
        PyList_SET_ITEM(list, i, Py_NewRef(values[i]));
    return list;
}
