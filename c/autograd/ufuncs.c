/* A ufunc on a few floats, without NumPy's dispatch, which is over a quarter of a small op.
 *
 * The ufunc's own inner loop does the arithmetic, so the bits are the same. Whatever else NumPy
 * would have to decide is left to it: other dtypes, broadcasting, strides, and any floating-point
 * exception, for which the call is made again in full. Nothing is shared but the loops. */
#include "tensors.h"

#include <float.h>
#include <numpy/ufuncobject.h>

/* NumPy lets other threads run during longer loops. Every int up to MAX_EXACT is a float32. */
enum { MAX_ELEMENTS = 500, MAX_EXACT = 1 << 24 };

int ufuncs_setup(void) { return PyUFunc_ImportUFuncAPI(); }

static int find_loop(const PyUFuncObject *ufunc, int type)
{
    for (int i = 0; i < ufunc->ntypes; i++) {
        const char *types = ufunc->types + i * ufunc->nargs;
        if (types[0] == type && types[ufunc->nin - 1] == type)
            return types[ufunc->nin] == type && ufunc->functions[i] ? i : -1;
    }
    return -1;
}

small_loops small_loops_of(PyObject *function)
{
    const PyUFuncObject *ufunc = (PyUFuncObject *)function;
    if (!Py_IS_TYPE(function, &PyUFunc_Type) || ufunc->core_enabled || ufunc->nout != 1 ||
        ufunc->nin < 1 || ufunc->nin > 2)
        return (small_loops){-1, -1};
    return (small_loops){find_loop(ufunc, NPY_FLOAT), find_loop(ufunc, NPY_DOUBLE)};
}

static bool is_like(PyArrayObject *array, PyArrayObject *model)
{
    bool like = PyArray_DESCR(array) == PyArray_DESCR(model) &&
                PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO) &&
                PyArray_NDIM(array) == PyArray_NDIM(model);
    for (int i = 0; like && i < PyArray_NDIM(model); i++)
        like = PyArray_DIM(array, i) == PyArray_DIM(model, i);
    return like;
}

/* A Python number takes the other operand's dtype. False if that might warn, or round an int. */
static bool read_number(PyObject *value, double *number)
{
    if (PyFloat_CheckExact(value)) {
        *number = PyFloat_AS_DOUBLE(value);
        return *number == 0 || (fabs(*number) >= FLT_MIN && fabs(*number) <= FLT_MAX);
    }
    int overflow = 1;
    long whole = PyLong_CheckExact(value) ? PyLong_AsLongAndOverflow(value, &overflow) : 0;
    *number = (double)whole;
    return !overflow && whole >= -MAX_EXACT && whole <= MAX_EXACT;
}

/* None if NumPy must do it. */
static PyObject *try_loop(PyUFuncObject *ufunc, small_loops loops, PyObject *const *args)
{
    PyArrayObject *model = (PyArrayObject *)args[PyArray_CheckExact(args[0]) ? 0 : ufunc->nin - 1];
    if (!PyArray_CheckExact(model))
        return Py_None;
    bool single = PyArray_DESCR(model) == descr_of(POBJ_FLOAT32);
    int loop = single                                           ? loops.float32
               : PyArray_DESCR(model) == descr_of(POBJ_FLOAT64) ? loops.float64
                                                                : -1;
    npy_intp size = 1, itemsize = single ? sizeof(float) : sizeof(double), steps[3];
    for (int i = 0; i < PyArray_NDIM(model); i++)
        size *= PyArray_DIM(model, i);
    if (loop < 0 || !size || size > MAX_ELEMENTS)
        return Py_None;
    char *data[3];
    double number = 0;
    float narrowed;
    for (int i = 0; i < ufunc->nin; i++) {
        bool is_array = PyArray_CheckExact(args[i]);
        if (is_array ? !is_like((PyArrayObject *)args[i], model) : !read_number(args[i], &number))
            return Py_None;
        data[i] = is_array ? PyArray_BYTES((PyArrayObject *)args[i])
                  : single ? (char *)&narrowed
                           : (char *)&number;
        steps[i] = is_array ? itemsize : 0;
    }
    narrowed = single ? (float)number : 0;
    PyObject *result = empty_like(model);
    if (!result)
        return NULL;
    data[ufunc->nin] = PyArray_BYTES((PyArrayObject *)result);
    steps[ufunc->nin] = itemsize;
    PyUFunc_getfperr(); /* which clears the flags */
    ufunc->functions[loop](data, &size, steps, ufunc->data ? ufunc->data[loop] : NULL);
    if (PyUFunc_getfperr())
        Py_SETREF(result, Py_None);
    return result;
}

PyObject *call_on_arrays(PyObject *function, small_loops loops, PyObject *const *args, size_t count)
{
    PyUFuncObject *ufunc = (PyUFuncObject *)function;
    bool may = (loops.float32 >= 0 || loops.float64 >= 0) && count == (size_t)ufunc->nin;
    PyObject *result = may ? try_loop(ufunc, loops, args) : Py_None;
    return result != Py_None ? result : PyObject_Vectorcall(function, args, count, NULL);
}
