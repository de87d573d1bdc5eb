/* Between NumPy arrays and storages.
 *
 * A storage made from an array holds that array, and hands the same one to ops whenever a tensor
 * covers it exactly. Other tensors get a view that is made on the spot, so a tensor itself holds no
 * Python object, and releasing its data is one store. The memory of a storage that a tensor
 * has never changes, and the tables here are filled at import, so nothing races. */
#define POBJ_IMPORTS_NUMPY
#include "tensors.h"

/* From this size, a buffer is freed by whichever thread drops it last; see refcount.c. */
enum { PROMPT_FREE_BYTES = 1 << 16, DTYPE_COUNT = POBJ_COMPLEX128 + 1 };

static PyArray_Descr *descrs[2][DTYPE_COUNT]; /* native, then swapped */
static int8_t codes[NPY_NTYPES_LEGACY];       /* by NumPy's type number; -1 if unsupported */

int arrays_setup(void)
{
    static const int numbers[DTYPE_COUNT] = {
        NPY_BOOL,    NPY_INT8,    NPY_INT16,      NPY_INT32,     NPY_INT64,
        NPY_UINT8,   NPY_UINT16,  NPY_UINT32,     NPY_UINT64,    NPY_FLOAT16,
        NPY_FLOAT32, NPY_FLOAT64, NPY_LONGDOUBLE, NPY_COMPLEX64, NPY_COMPLEX128};
    if (PyArray_ImportNumPyAPI() < 0)
        return -1;
    memset(codes, -1, sizeof codes);
    for (int code = DTYPE_COUNT - 1; code >= 0; code--) {
        if (!(descrs[0][code] = PyArray_DescrFromType(numbers[code])) ||
            !(descrs[1][code] = PyArray_DescrNewByteorder(descrs[0][code], NPY_SWAP)))
            return -1;
        for (int number = 0; number < NPY_NTYPES_LEGACY; number++)
            if (PyTypeNum_ISNUMBER(number) && PyArray_EquivTypenums(number, numbers[code]))
                codes[number] = (int8_t)code;
    }
    return 0;
}

PyArray_Descr *descr_of(int dtype) { return descrs[dtype >= POBJ_SWAPPED][dtype & ~POBJ_SWAPPED]; }

int dtype_of(PyArrayObject *array)
{
    int number = PyArray_TYPE(array),
        code = number >= 0 && number < NPY_NTYPES_LEGACY ? codes[number] : -1;
    return code >= 0 && PyArray_ISBYTESWAPPED(array) ? code | POBJ_SWAPPED : code;
}

PyArrayObject *as_array(PyObject *value)
{
    if (value && !PyArray_CheckExact(value))
        Py_SETREF(value,
                  PyArray_IsScalar(value, Generic)
                      ? PyArray_FromScalar(value, NULL)
                      : PyErr_Format(PyExc_TypeError, "expected a NumPy array, not %T", value));
    if (value && dtype_of((PyArrayObject *)value) < 0)
        Py_SETREF(value, PyErr_Format(PyExc_TypeError, "a tensor cannot have the dtype %S",
                                      PyArray_DESCR((PyArrayObject *)value)));
    return (PyArrayObject *)value;
}

PyObject *empty_like(PyArrayObject *array)
{
    return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(PyArray_DESCR(array)),
                                PyArray_NDIM(array), PyArray_DIMS(array), NULL, NULL, 0, NULL);
}

bool is_exclusive(PyObject *value)
{
    PyArrayObject *array = (PyArrayObject *)value;
    if (!PyArray_CheckExact(value) || !pobj_is_unique(value) ||
        !PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY))
        return false;
    PyObject *base = PyArray_BASE(array);
    if (!base)
        return PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA);
    return PyArray_CheckExact(base) && pobj_is_unique(base) &&
           PyArray_CHKFLAGS((PyArrayObject *)base, NPY_ARRAY_OWNDATA) &&
           PyArray_NBYTES((PyArrayObject *)base) == PyArray_NBYTES(array);
}

bool array_fits(PyArrayObject *array, const pobj_geometry *geometry)
{
    if (PyArray_NDIM(array) != geometry->ndim || dtype_of(array) != geometry->dtype)
        return false;
    for (int i = 0; i < geometry->ndim; i++)
        if (PyArray_DIM(array, i) != geometry->dims[i])
            return false;
    return true;
}

void describe_array(pobj_geometry *geometry, PyArrayObject *array, const graph_storage *storage)
{
    int ndim = PyArray_NDIM(array);
    geometry->offset = (size_t)(PyArray_BYTES(array) - storage->base.data);
    geometry->dtype = (uint8_t)dtype_of(array);
    geometry->ndim = (uint8_t)ndim;
    for (int i = 0; i < ndim; i++) {
        geometry->dims[i] = PyArray_DIM(array, i);
        geometry->dims[ndim + i] = PyArray_STRIDE(array, i);
    }
}

void copy_geometry(pobj_geometry *to, const pobj_geometry *from)
{
    memcpy(to, from, pobj_geometry_size(geometry_room(from)));
    Py_XINCREF(layout_of(to));
}

/* The first byte of the array's elements, and how many they cover. */
static char *bytes_of(PyArrayObject *array, size_t *nbytes)
{
    _Static_assert(sizeof(npy_intp) == sizeof(int64_t), "only 64-bit platforms are supported");
    int64_t low, high;
    pobj_extent((size_t)PyArray_ITEMSIZE(array), PyArray_NDIM(array),
                (const int64_t *)PyArray_DIMS(array), (const int64_t *)PyArray_STRIDES(array), &low,
                &high);
    *nbytes = (size_t)high - (size_t)low;
    return PyArray_BYTES(array) + low;
}

static PyArrayObject *owner_of(const graph_storage *storage)
{
    return storage->base.host_owned ? storage->base.context : NULL;
}

bool storage_contains(const graph_storage *storage, PyArrayObject *array)
{
    if (PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA))
        return array == owner_of(storage);
    size_t nbytes;
    uintptr_t offset = (uintptr_t)bytes_of(array, &nbytes) - (uintptr_t)storage->base.data;
    return nbytes && offset < storage->base.nbytes && nbytes <= storage->base.nbytes - offset;
}

graph_storage *storage_adopt(PyArrayObject *array)
{
    graph_storage *storage = (graph_storage *)pobj_allocate(storage_type, 0);
    if (!storage)
        return (graph_storage *)PyErr_NoMemory();
    storage->base.data = bytes_of(array, &storage->base.nbytes);
    if (storage->base.nbytes > POBJ_MAX_STORAGE_BYTES) {
        pobj_discard(&storage->head);
        return (graph_storage *)PyErr_Format(PyExc_ValueError,
                                             "the array's strides span over 256 TiB");
    }
    storage->base.readonly = !PyArray_ISWRITEABLE(array);
    storage->base.host_owned = true;
    storage->base.context = Py_NewRef(array);
    if (storage->base.nbytes >= PROMPT_FREE_BYTES) {
        pobj_free_promptly((PyObject *)array);
        if (PyArray_BASE(array) && PyArray_CheckExact(PyArray_BASE(array)) &&
            pobj_is_unique(PyArray_BASE(array)))
            pobj_free_promptly(PyArray_BASE(array));
    }
    pobj_mark_hosted(&storage->head);
    pobj_publish(&storage->head);
    return storage;
}

/* Consumes base. */
static PyObject *view_on(PyObject *base, graph_storage *storage, const pobj_geometry *geometry,
                         bool writable)
{
    static max_align_t nothing; /* NumPy would allocate for a NULL pointer */
    if (!base)
        return NULL;
    const npy_intp *dims = (const npy_intp *)geometry->dims;
    PyObject *view = PyArray_NewFromDescr(
        &PyArray_Type, (PyArray_Descr *)Py_NewRef(descr_of(geometry->dtype)), geometry->ndim, dims,
        dims + geometry->ndim,
        storage->base.data ? storage->base.data + geometry->offset : (char *)&nothing,
        writable && !storage->base.readonly ? NPY_ARRAY_WRITEABLE : 0, NULL);
    if (!view)
        Py_DECREF(base);
    else if (PyArray_SetBaseObject((PyArrayObject *)view, base) < 0)
        Py_CLEAR(view);
    return view;
}

PyObject *export_array(graph_storage *storage, const pobj_geometry *geometry, bool writable)
{
    return view_on(pobj_wrap(&storage->head), storage, geometry, writable);
}

PyObject *array_of(graph_storage *storage, const pobj_geometry *geometry)
{
    PyArrayObject *owner = owner_of(storage);
    if (!owner)
        return export_array(storage, geometry, true);
    bool whole = PyArray_BYTES(owner) == storage->base.data + geometry->offset &&
                 array_fits(owner, geometry);
    for (int i = 0; whole && i < geometry->ndim; i++)
        whole = PyArray_STRIDE(owner, i) == geometry->dims[geometry->ndim + i];
    return whole ? Py_NewRef(owner) : view_on(Py_NewRef(owner), storage, geometry, true);
}

PyObject *shape_of(const pobj_geometry *geometry)
{
    if (layout_of(geometry))
        return PyObject_GetAttrString(layout_of(geometry), "shape");
    return PyArray_IntTupleFromIntp(geometry->ndim, (const npy_intp *)geometry->dims);
}

int same_shape(const pobj_geometry *a, const pobj_geometry *b)
{
    if (!layout_of(a) && !layout_of(b))
        return a->ndim == b->ndim && memcmp(a->dims, b->dims, a->ndim * sizeof *a->dims) == 0;
    PyObject *first = shape_of(a), *second = first ? shape_of(b) : NULL;
    int same = second ? PyObject_RichCompareBool(first, second, Py_EQ) : -1;
    Py_XDECREF(first);
    Py_XDECREF(second);
    return same;
}

PyObject *copy_in_c_order(PyArrayObject *array)
{
    size_t nbytes = (size_t)PyArray_NBYTES(array);
    if (!PyArray_IS_C_CONTIGUOUS(array) || nbytes >= PROMPT_FREE_BYTES)
        return PyArray_NewCopy(array, NPY_CORDER);
    /* That takes three times as long for a small one. */
    PyObject *copy = empty_like(array);
    if (copy)
        memcpy(PyArray_DATA((PyArrayObject *)copy), PyArray_DATA(array), nbytes);
    return copy;
}
