/* Calling an op: run its forward function on arrays, make the result, and record a node that saves
 * just what the rules of the tracked operands use.
 *
 * An Op never changes. The call works from snapshots, so other threads may write to an operand or
 * release it, and nothing can see the result or the node until each is complete. */
#include "calls.h"

enum { FEW = 8 }; /* arguments that need no allocation */

const rule *rule_at(const Op *op, size_t position)
{
    if (op->variadic && position >= (size_t)op->rule_count)
        position = (size_t)op->rule_count - 1;
    return position < (size_t)op->rule_count && op->rules[position].function ? &op->rules[position]
                                                                             : NULL;
}

/* Whether a result of this dtype has a history. An integer does only if it came from one. */
static int carries_history(const Op *op, int dtype, const snapshot *operands, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (!operands[i].from.target)
            continue;
        if (is_complex(dtype)) {
            PyErr_Format(PyExc_TypeError, "%S gives a complex result, which cannot have a gradient",
                         op->name);
            return -1;
        }
        if (is_floating(dtype) || !is_floating(operands[i].geometry->dtype))
            return 1;
    }
    return 0;
}

static PyObject *constants_of(PyObject *const *args, const snapshot *operands, size_t count)
{
    PyObject *constants = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; constants && i < count; i++)
        PyTuple_SET_ITEM(constants, (Py_ssize_t)i,
                         Py_NewRef(operands[i].tensor ? Py_None : args[i]));
    return constants;
}

/* Owned. Moves the references that it keeps out of the operands. */
static graph_node *record(Op *op, PyObject *const *args, snapshot *operands, size_t count,
                          graph_storage *storage, const pobj_geometry *geometry)
{
    uint64_t used = 0; /* by position; sources are among the first 64 arguments */
    uint32_t inputs = 0, operand_count = 0;
    bool uses_result = false, uses_constants = false, distributed = layout_of(geometry);
    for (size_t i = 0; i < count; i++) {
        distributed |= operands[i].tensor && layout_of(operands[i].geometry);
        if (operands[i].tensor || rule_at(op, i))
            operand_count = (uint32_t)i + 1;
        if (!operands[i].from.target)
            continue;
        inputs++;
        const rule *derivative = rule_at(op, i);
        for (int j = 0; j < derivative->count; j++) {
            int source = derivative->sources[j];
            if (source == SOURCE_RESULT)
                uses_result = true;
            else if (source >= (Py_ssize_t)count)
                return (graph_node *)PyErr_Format(PyExc_TypeError, "too few arguments for %S",
                                                  op->name);
            else if (source >= 0 && operands[source].tensor)
                used |= (uint64_t)1 << source;
            else if (source >= 0)
                uses_constants = true;
        }
    }
    PyObject *constants = uses_constants ? constants_of(args, operands, count) : NULL;
    if (uses_constants && !constants)
        return NULL;
    uint32_t saves = pobj_popcount(used) + uses_result;
    op_node *whole = (op_node *)pobj_allocate(
        node_type, sizeof(op_node) - sizeof(layer_node) + inputs * sizeof(input_edge) +
                       saves * sizeof(saved_tensor) + pobj_geometry_size(geometry_room(geometry)));
    if (!whole) {
        Py_XDECREF(constants);
        return (graph_node *)PyErr_NoMemory();
    }
    whole->op = op;
    whole->constants = constants;
    whole->operand_count = operand_count;
    graph_node *node = &whole->node;
    node->is_op = true;
    node->made = moment_now();
    /* If it saves no tensor, a pass has nothing to free. */
    atomic_init(&node->options, (distributed ? NODE_DISTRIBUTED : 0) | (saves ? 0 : NODE_REUSABLE));
    node->inputs = (input_edge *)(whole + 1);
    node->saved = (saved_tensor *)(node->inputs + inputs);
    node->outputs = (char *)(node->saved + saves);
    node->output_count = 1;
    node->output_room = geometry_room(geometry);
    copy_geometry(output_geometry(node, 0), geometry);

    for (size_t i = 0; i < count; i++) {
        snapshot *operand = &operands[i];
        if (operand->from.target)
            node->inputs[node->input_count++] = (input_edge){pobj_edge_adopt(operand->from.target),
                                                             operand->from.index, (uint32_t)i};
        operand->from.target = NULL;
        if (i < 64 && used >> i & 1) {
            node->saved[node->saved_count++] =
                (saved_tensor){pobj_edge_new(&operand->tensor->head, POBJ_STRONG_EDGE),
                               pobj_edge_adopt(&operand->storage->head), operand->version,
                               NOT_AN_OUTPUT, (int32_t)i};
            operand->storage = NULL;
        }
    }
    if (uses_result)
        node->saved[node->saved_count++] = (saved_tensor){
            .storage = pobj_edge_new(&storage->head, POBJ_STRONG_EDGE),
            .version = settled_version(storage),
            .output = 0,
            .source = SOURCE_RESULT,
        };
    if (constants || layout_of(geometry))
        pobj_mark_hosted(&node->head);
    pobj_publish(&node->head);
    return node;
}

static graph_tensor *compute(Op *op, PyObject *const *args, const snapshot *operands,
                             PyObject **arrays, size_t count, bool grad)
{
    size_t made = 0;
    for (; made < count; made++) {
        const snapshot *operand = &operands[made];
        arrays[made] = operand->tensor ? array_of(operand->storage, operand->geometry) : args[made];
        if (!arrays[made])
            break;
    }
    PyArrayObject *array =
        made == count ? as_array(call_on_arrays(op->forward, op->loops, arrays, count)) : NULL;
    while (made--)
        if (operands[made].tensor)
            Py_DECREF(arrays[made]);
    graph_tensor *result = array ? new_result(array, operands, count, grad) : NULL;
    Py_XDECREF(array);
    return result;
}

/* Calls policy(op, args) or policy(op, args, result). */
static PyObject *consult(int which, Op *op, PyObject *const *args, size_t count, PyObject *result)
{
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    if (!tuple)
        return NULL;
    for (size_t i = 0; i < count; i++)
        PyTuple_SET_ITEM(tuple, (Py_ssize_t)i, Py_NewRef(args[i]));
    PyObject *given[] = {(PyObject *)op, tuple, result};
    PyObject *answer = call_policy(which, given, result ? 3 : 2);
    Py_DECREF(tuple);
    return answer;
}

/* Python computes on the shards, and the node is recorded here as for any other result. */
static graph_tensor *compute_distributed(Op *op, PyObject *const *args, const snapshot *operands,
                                         size_t count, bool grad)
{
    snapshot answer;
    PyObject *value = consult(POLICY_DISPATCH, op, args, count, NULL);
    int status = value ? take_snapshot(value, WITH_DATA, &answer) : -1;
    graph_tensor *result = status < 0 ? NULL : new_tensor(answer.storage, answer.geometry);
    for (size_t i = 0; result && i < count; i++)
        if (operands[i].storage == answer.storage)
            mark_view(result, &operands[i], grad);
    Py_XDECREF(value);
    return result;
}

static PyObject *apply(Op *op, PyObject *const *args, size_t count, snapshot *operands,
                       PyObject **arrays)
{
    mode_flags mode;
    pobj_pace();
    if (read_mode(&mode) < 0)
        return NULL;
    bool distributed = false;
    graph_tensor *result = NULL;
    size_t taken = 0;
    for (; taken < count; taken++) {
        operands[taken] = (snapshot){0};
        if (!as_tensor(args[taken]))
            continue;
        int wants = WITH_DATA | (mode.grad && rule_at(op, taken) ? WITH_ORIGIN : 0);
        if ((mode.watched && report_read(args[taken], READ_TRACEABLY) < 0) ||
            take_snapshot(args[taken], wants, &operands[taken]) < 0)
            break;
        distributed |= layout_of(operands[taken].geometry) != NULL;
    }
    if (taken == count)
        result = distributed ? compute_distributed(op, args, operands, count, mode.grad)
                             : compute(op, args, operands, arrays, count, mode.grad);

    int history = 0;
    if (result) {
        const pobj_geometry *geometry = geometry_of(result);
        graph_storage *storage = (graph_storage *)pobj_edge_target(result->base.storage);
        history = carries_history(op, geometry->dtype, operands, count);
        graph_node *node =
            history > 0 ? record(op, args, operands, count, storage, geometry) : NULL;
        uint32_t rewrites = result->rewrites; /* a view's history is as old as its operand's */
        if (node)
            put_origin(result, (origin){&node->head, 0});
        else if (history)
            history = -1;
        result->rewrites = rewrites;
    }
    while (taken--)
        drop_snapshot(&operands[taken]);
    if (history < 0) {
        pobj_publish(&result->head);
        pobj_release(&result->head);
        return NULL;
    }
    PyObject *tensor = finish_tensor(result);
    if (tensor && mode.watched) {
        PyObject *answer = consult(POLICY_RECORDED, op, args, count, tensor);
        if (!answer)
            Py_CLEAR(tensor);
        Py_XDECREF(answer);
    }
    return tensor;
}

PyObject *apply_op(Op *op, PyObject *const *args, size_t count)
{
    if (count <= FEW) {
        snapshot operands[FEW];
        PyObject *arrays[FEW];
        return apply(op, args, count, operands, arrays);
    }
    snapshot *operands = pobj_alloc(count * (sizeof *operands + sizeof(PyObject *)));
    PyObject *result = operands ? apply(op, args, count, operands, (PyObject **)(operands + count))
                                : PyErr_NoMemory();
    free(operands);
    return result;
}

static PyObject *op_call(PyObject *self, PyObject *const *args, size_t nargsf, PyObject *keywords)
{
    Op *op = (Op *)self;
    size_t count = (size_t)PyVectorcall_NARGS(nargsf), first = 0;
    if (keywords && PyTuple_GET_SIZE(keywords))
        return PyErr_Format(PyExc_TypeError, "%S takes no keyword arguments", op->name);
    while (first < count && (PyArray_CheckExact(args[first]) || !as_tensor(args[first])))
        first++;
    if (first == count) /* a rule that is running on arrays */
        return PyObject_Vectorcall(op->forward, args, nargsf, NULL);
    return apply_op(op, args, count);
}

static int parse_rule(PyObject *spec, rule *parsed)
{
    PyObject *sources;
    *parsed = (rule){0};
    if (spec == Py_None)
        return 0;
    if (!PyTuple_Check(spec) ||
        !PyArg_ParseTuple(spec, "OO!", &parsed->function, &PyTuple_Type, &sources) ||
        PyTuple_GET_SIZE(sources) > MAX_SOURCES)
        goto invalid;
    for (; parsed->count < PyTuple_GET_SIZE(sources); parsed->count++) {
        int source = PyLong_AsInt(PyTuple_GET_ITEM(sources, parsed->count));
        if (PyErr_Occurred() || source < SOURCE_SPARE || source >= 64)
            goto invalid;
        parsed->sources[parsed->count] = source;
    }
    pobj_keep_forever(parsed->function);
    return 0;
invalid:
    PyErr_SetString(PyExc_ValueError, "a rule is None, or a function and a tuple of its sources");
    return -1;
}

static PyObject *op_new(PyTypeObject *cls, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *name, *forward, *specs;
    int variadic;
    if (!PyArg_ParseTuple(args, "UOO!p", &name, &forward, &PyTuple_Type, &specs, &variadic))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(specs);
    rule *rules = pobj_alloc((size_t)(count + 1) * sizeof *rules);
    if (!rules)
        return PyErr_NoMemory();
    Py_ssize_t parsed = 0;
    while (parsed < count && parse_rule(PyTuple_GET_ITEM(specs, parsed), &rules[parsed]) == 0)
        parsed++;
    Op *op = parsed == count ? PyObject_New(Op, cls) : NULL;
    if (!op) {
        free(rules);
        return NULL;
    }
    op->vectorcall = op_call;
    op->variadic = variadic && count;
    op->loops = small_loops_of(forward);
    op->rule_count = count;
    op->rules = rules;
    op->specs = Py_NewRef(specs);
    op->name = Py_NewRef(name);
    pobj_keep_forever(op->forward = forward);
    pobj_keep_forever((PyObject *)op);
    return (PyObject *)op;
}

static PyMemberDef op_members[] = {
    {"name", Py_T_OBJECT_EX, offsetof(Op, name), Py_READONLY, NULL},
    {"rules", Py_T_OBJECT_EX, offsetof(Op, specs), Py_READONLY, NULL},
    {"forward", Py_T_OBJECT_EX, offsetof(Op, forward), Py_READONLY, NULL},
    {0},
};

PyTypeObject Op_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve.tensor._native.Op",
    .tp_basicsize = sizeof(Op),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = op_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Op, vectorcall),
    .tp_members = op_members,
};
