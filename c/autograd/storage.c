/* Storages as Python makes and reads them, and the memory that a tensor exports.
 *
 * Storage.__new__ gives one with no memory, which other threads can see before __init__ fills it.
 * That happens once, under the lock, so whoever may meet such a storage reads it under the lock. */
#include "classes.h"

static graph_storage *storage_of(PyObject *value)
{
    return (graph_storage *)pobj_borrow_as(value, storage_type);
}

static PyObject *storage_initialize(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *value;
    Py_ssize_t size;
    graph_storage *storage = PyArg_ParseTuple(args, "On", &value, &size) ? storage_of(value) : NULL;
    if (!storage)
        return NULL;
    PyObject *array = PyArray_ZEROS(1, (npy_intp[]){size}, NPY_UINT8, 0);
    if (!array)
        return NULL;
    pobj_free_promptly(array);
    pobj_object_lock(&storage->head);
    bool first = !storage->base.data && !storage->base.has_deleter;
    if (first) {
        storage->base.context = array;
        storage->base.host_owned = true;
        storage->base.data = PyArray_BYTES((PyArrayObject *)array);
        storage->base.nbytes = (size_t)size;
        pobj_mark_hosted(&storage->head);
    }
    pobj_object_unlock(&storage->head);
    if (first)
        Py_RETURN_NONE;
    Py_DECREF(array);
    return PyErr_Format(PyExc_RuntimeError, "a Storage is initialised only once");
}

/* NULL with an error unless the storage has been initialised, after which its memory stays. */
static graph_storage *settled_storage(PyObject *value)
{
    graph_storage *storage = storage_of(value);
    if (!storage)
        return NULL;
    pobj_object_lock(&storage->head);
    bool settled = storage->base.data || storage->base.has_deleter;
    pobj_object_unlock(&storage->head);
    if (!settled)
        PyErr_Format(PyExc_RuntimeError, "this %T has no memory: call Storage.__init__()", value);
    return settled ? storage : NULL;
}

static PyObject *storage_facts(PyObject *Py_UNUSED(module), PyObject *value)
{
    graph_storage *storage = storage_of(value);
    if (!storage)
        return NULL;
    pobj_object_lock(&storage->head); /* against storage_initialize */
    char *data = storage->base.data;
    size_t nbytes = storage->base.nbytes;
    pobj_object_unlock(&storage->head);
    return Py_BuildValue("NnI", PyLong_FromVoidPtr(data), (Py_ssize_t)nbytes,
                         atomic_load(&storage->base.version));
}

static PyObject *storage_bytes(PyObject *Py_UNUSED(module), PyObject *value)
{
    graph_storage *storage = storage_of(value);
    if (!storage)
        return NULL;
    geometry_buffer flat = {.geometry = {.dtype = POBJ_UINT8, .ndim = 1}};
    pobj_object_lock(&storage->head); /* against storage_initialize */
    int64_t dims[] = {(int64_t)storage->base.nbytes, 1};
    pobj_object_unlock(&storage->head);
    memcpy(flat.room + sizeof flat.geometry, dims, sizeof dims);
    return export_array(storage, &flat.geometry, false);
}

static PyObject *adopt_view(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (!check_count("adopt_view", count, 2))
        return NULL;
    snapshot source = {.storage = storage_of(args[1]), .detached = true};
    PyArrayObject *array = source.storage ? as_array(Py_NewRef(args[0])) : NULL;
    PyObject *tensor = array ? finish_tensor(new_result(array, &source, 1, false)) : NULL;
    Py_XDECREF(array);
    return tensor;
}

static PyObject *tensor_at(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *value, *shape, *strides;
    PyArrayObject *model;
    Py_ssize_t offset;
    if (!PyArg_ParseTuple(args, "OO!OOn", &value, &PyArray_Type, &model, &shape, &strides, &offset))
        return NULL;
    npy_intp sizes[POBJ_MAX_DIMS], steps[POBJ_MAX_DIMS];
    graph_storage *storage = settled_storage(value);
    int ndim = storage ? PyArray_IntpFromSequence(shape, sizes, POBJ_MAX_DIMS) : -1, given = ndim;
    if (ndim >= 0 && strides != Py_None)
        given = PyArray_IntpFromSequence(strides, steps, POBJ_MAX_DIMS);
    if (given < 0)
        return NULL;
    if (given != ndim)
        Py_RETURN_NONE;
    return wrap_and_release(
        pobj_tensor_new(&storage->head, dtype_of(model), ndim, (const int64_t *)sizes,
                        strides == Py_None ? NULL : (const int64_t *)steps, (size_t)offset));
}

/* glibc gives the top of its heap back once twice the largest block that it has ever unmapped lies
 * free there. A training step frees far more than twice its largest array, so each step would fault
 * all its pages in again, which takes a quarter of a transformer block's time. Freeing one block of
 * nearly the largest size that counts lets it keep 62 MiB. No page is touched, a program's own
 * mallopt() settings prevail, and other allocators take no notice. */
static PyObject *keep_freed_memory(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    static _Atomic bool done;
    if (!atomic_load(&done) && !atomic_exchange(&done, true)) {
        void *volatile block = malloc((size_t)31 << 20);
        free(block);
    }
    Py_RETURN_NONE;
}

PyMethodDef storage_functions[] = {
    {"keep_freed_memory", keep_freed_memory, METH_NOARGS, NULL},
    {"storage_initialize", storage_initialize, METH_VARARGS, NULL},
    {"storage_facts", storage_facts, METH_O, NULL},
    {"storage_bytes", storage_bytes, METH_O, NULL},
    {"adopt_view", AS_METHOD(adopt_view), METH_FASTCALL, NULL},
    {"tensor_at", tensor_at, METH_VARARGS, NULL},
    {0},
};

PyObject *tensor_export(PyObject *self, PyObject *writable)
{
    snapshot shot;
    if (report_read(self, READ_AS_VALUES) < 0 || take_snapshot(self, WITH_DATA, &shot) < 0)
        return NULL;
    PyObject *array = export_array(shot.storage, shot.geometry, writable == Py_True);
    drop_snapshot(&shot);
    return array;
}

/* The buffer belongs to a read-only array on the storage, so it outlasts release_data() and keeps
 * no graph alive. NumPy asks for it before it tries __array__, so a consumer that wants numbers,
 * and not mere bytes, of a tensor that needs a gradient gets them from there. */
static int get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    view->obj = NULL;
    graph_tensor *tensor = checked_tensor(self);
    if (!tensor)
        return -1;
    bool distributed = geometry_of(tensor)->tagged;
    if (distributed || (flags & PyBUF_WRITABLE)) {
        PyErr_SetString(PyExc_BufferError,
                        distributed
                            ? "a distributed tensor has no buffer: use its local_value() or numpy()"
                            : "a tensor's buffer is read-only: write with copy_()");
        return -1;
    }
    PyObject *array = is_tracked(tensor) && (flags & PyBUF_FORMAT)
                          ? PyObject_CallMethod(self, "__array__", NULL)
                          : tensor_export(self, Py_False);
    if (array && !PyArray_Check(array))
        Py_SETREF(array, PyErr_Format(PyExc_TypeError, "__array__ gave %T, not an array", array));
    int status = array ? PyObject_GetBuffer(array, view, flags) : -1;
    Py_XDECREF(array);
    return status;
}

PyBufferProcs tensor_buffer = {.bf_getbuffer = get_buffer};
