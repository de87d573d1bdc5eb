/* Floor 1 of pyobjpreserve.tensor._native: the hooks into Python, moments, and the grad mode.
 *
 * This extension makes results, records nodes, saves tensors and orders backward passes. Each floor
 * has a header that includes the one below, and verify/floors.toml lists their files. Everything
 * needs an attached thread unless it says otherwise. */
#ifndef POBJ_AUTOGRAD_BASE_H
#define POBJ_AUTOGRAD_BASE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pyobjpreserve_compiler.h>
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

/* Checked in the test build and wherever POBJ_ASSERTIONS is defined, as in the runtime. */
#if defined(POBJ_ASSERTIONS) || defined(POBJ_TESTING)
#define POBJ_ASSERT(condition)                                                                     \
    ((condition) ? (void)0 : Py_FatalError("assertion failed: " #condition))
#else
#define POBJ_ASSERT(condition) ((void)sizeof(!(condition)))
#endif

/* Wraps an owned reference and releases it. None for NULL. */
static inline PyObject *wrap_and_release(pobj_object *object)
{
    PyObject *wrapper = object ? pobj_wrap(object) : Py_None;
    pobj_release(object);
    return wrapper;
}

/* The value of a strong edge of the owner's, as a Python object. */
static inline PyObject *wrap_field(pobj_object *owner, const pobj_field *field)
{
    pobj_object_lock(owner);
    pobj_field copy = pobj_edge_copy(*field);
    pobj_object_unlock(owner);
    return wrap_and_release(pobj_edge_open(copy));
}

/* ---- policy.c: the hooks, by which any floor asks Python ---- */

enum {
    POLICY_CONFORM,      /* make a gradient fit where it goes */
    POLICY_DISPATCH,     /* compute an op on distributed tensors */
    POLICY_READ,         /* in a watched mode: a tensor's data is being read */
    POLICY_RECORDED,     /* in a watched mode: an op has given its result */
    POLICY_CHANGED,      /* the error for a saved tensor that was written to */
    POLICY_STALE,        /* the error for a tensor whose history is stale */
    POLICY_OPERATE,      /* apply an operator to an operand that must be converted */
    POLICY_LEAF_EXTRAS,  /* what else a backward pass must attend to on a leaf */
    POLICY_LAYER_EXTRAS, /* or on a layer's context */
    POLICY_COUNT
};

extern PyMethodDef policy_functions[];
/* Calls one of the functions that Python installed; see _native.pyi. */
PyObject *call_policy(int which, PyObject *const *args, size_t count);
/* The same for one that returns an exception, which is raised. */
void raise_policy(int which, PyObject *const *args, size_t count);
bool check_count(const char *name, Py_ssize_t given, Py_ssize_t expected);

/* ---- moments.c: any thread ---- */

typedef struct {
    uint64_t serial; /* no other moment has it: a thread in the high bits, its count in the low */
    PyTime_t time;   /* zero for as long as only one thread has taken moments */
} moment;

enum { SERIAL_BITS = 36 };

/* Whether the same thread drew both serials, `later` after `earlier`. */
static inline bool serial_follows(uint64_t later, uint64_t earlier)
{
    return later > earlier && !((later ^ earlier) >> SERIAL_BITS);
}

/* Whichever threads took them. */
static inline bool moment_follows(moment later, moment earlier)
{
    return later.time > earlier.time || serial_follows(later.serial, earlier.serial);
}

moment moment_now(void);

/* (serial, time) */
static inline PyObject *moment_to_python(moment when)
{
    return Py_BuildValue("KL", (unsigned long long)when.serial, (long long)when.time);
}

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

#endif
