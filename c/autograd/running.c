/* The calls of layers that are in progress, on any thread.
 *
 * A layer may hand its tensors to a pool, whose threads must not be warned for reading them. So
 * each call is listed for as long as it lasts, and _running.py looks through the list before it
 * warns. The list is in shards, so that threads which run layers do not write to one place.
 *
 * An entry borrows from its call. Its thread removes it, and a reader takes references, under the
 * shard's spin lock. No thread detaches with it, so neither os.fork() nor the exit finds one held.
 * A PyMutex can be handed to a waiter that never runs again. */
#include "graph.h"

enum { SHARDS = 64, FEW = 8 };

typedef struct {
    PyObject *context, *args, *kwargs;
    moment began;
} call;

static struct shard {
    _Alignas(128) _Atomic bool is_locked;
    call *calls;
    size_t count, capacity;
} shards[SHARDS];

static struct shard *own_shard(void) { return &shards[PyThreadState_Get()->id % SHARDS]; }

static void lock(struct shard *shard)
{
    while (atomic_exchange(&shard->is_locked, true)) {
    }
}

static void unlock(struct shard *shard)
{
    atomic_store_explicit(&shard->is_locked, false, memory_order_release); /* pairs with lock() */
}

static bool enlist(struct shard *shard, call entry)
{
    lock(shard);
    bool room =
        pobj_reserve((void **)&shard->calls, &shard->capacity, shard->count, 1, sizeof entry);
    if (room)
        shard->calls[shard->count++] = entry;
    unlock(shard);
    return room;
}

static void unlist(struct shard *shard, uint64_t serial)
{
    lock(shard);
    for (size_t i = shard->count; i--;) {
        if (shard->calls[i].began.serial == serial) {
            shard->calls[i] = shard->calls[--shard->count];
            break;
        }
    }
    unlock(shard);
}

PyObject *call_layer(PyObject *layer, bool forward, PyObject *function, PyObject *context,
                     PyObject *args, PyObject *kwargs)
{
    size_t count = 1 + (size_t)PyTuple_GET_SIZE(args);
    struct shard *shard = own_shard();
    call entry = {context, args, kwargs ? kwargs : Py_None, moment_now()};
    PyObject *local[FEW], **stack = count <= FEW ? local : pobj_alloc(count * sizeof *stack);
    PyObject *result = NULL;
    if (stack && enlist(shard, entry)) {
        stack[0] = context;
        memcpy(stack + 1, &PyTuple_GET_ITEM(args, 0), (count - 1) * sizeof *stack);
        PyObject *outer = running_layer;
        running_layer = layer;
        result = forward ? call_in_mode(false, function, stack, count, kwargs)
                         : PyObject_VectorcallDict(function, stack, count, kwargs);
        running_layer = outer;
        unlist(shard, entry.began.serial);
    } else {
        PyErr_NoMemory();
    }
    if (stack != local)
        free(stack);
    return result;
}

static PyObject *call_layer_function(PyObject *Py_UNUSED(module), PyObject *const *args,
                                     Py_ssize_t count)
{
    if (!check_count("call_layer", count, 6))
        return NULL;
    if (!PyTuple_Check(args[4]) || (args[5] != Py_None && !PyDict_Check(args[5])))
        return PyErr_Format(PyExc_TypeError, "call_layer() needs a tuple, and a dict or None");
    return call_layer(args[0], args[1] == Py_True, args[2], args[3], args[4],
                      args[5] == Py_None ? NULL : args[5]);
}

/* Appends the shard's calls. One that ends meanwhile can move another down, so it goes downwards.
 */
static int report_calls(struct shard *shard, PyObject *list)
{
    for (size_t i = SIZE_MAX; i;) {
        call entry = {0};
        lock(shard);
        if ((i = i < shard->count ? i : shard->count)) {
            entry = shard->calls[--i];
            Py_INCREF(entry.context), Py_INCREF(entry.args), Py_INCREF(entry.kwargs);
        }
        unlock(shard);
        if (!entry.context)
            break;
        PyObject *item = Py_BuildValue("NNNN", entry.context, entry.args, entry.kwargs,
                                       moment_to_python(entry.began));
        int status = item ? PyList_Append(list, item) : -1;
        Py_XDECREF(item);
        if (status < 0)
            return -1;
    }
    return 0;
}

static PyObject *running_calls(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < SHARDS; i++)
        if (report_calls(&shards[i], list) < 0)
            Py_CLEAR(list);
    return list;
}

static PyObject *get_running_layer(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return Py_NewRef(running_layer ? running_layer : Py_None);
}

static PyObject *forget_running_calls(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    memset(shards, 0, sizeof shards);
    Py_RETURN_NONE;
}

PyMethodDef running_functions[] = {
    {"call_layer", AS_METHOD(call_layer_function), METH_FASTCALL, NULL},
    {"running_layer", get_running_layer, METH_NOARGS, NULL},
    {"running_calls", running_calls, METH_NOARGS, NULL},
    {"forget_running_calls", forget_running_calls, METH_NOARGS, NULL},
    {0},
};
