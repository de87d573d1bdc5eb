/* The tables of functions through which other extensions reach this copy of the library. They are
 * constant, so nothing races here. */
#include "runtime.h"

static int require(unsigned version)
{
    if (version <= POBJ_API_VERSION)
        return 0;
    PyErr_Format(PyExc_ImportError,
                 "this module was built for version %u of pyobjpreserve's C API, but the installed "
                 "pyobjpreserve has version %d: upgrade pyobjpreserve, or rebuild the module",
                 version, POBJ_API_VERSION);
    return -1;
}

/* The entries that only give a public name to a function of a lower floor. */

POBJ_HOT pobj_object *pobj_borrow_if(PyObject *value, const pobj_type *type)
{
    return value && is_wrapper(value) ? pobj_cast(native_of(value), type) : NULL;
}

PyObject *pobj_wrap_new(pobj_object *allocated) { return wrap_newborn(allocated); }
PyTypeObject *pobj_wrapper_base(void) { return &Wrapper_Type; }
void pobj_pace(void) { pace(); }
void pobj_free_promptly(PyObject *value) { refcount_unbias(value); }
void pobj_keep_forever(PyObject *value) { refcount_keep_forever(value); }
int pobj_is_unique(PyObject *value) { return refcount_is_unique(value); }
uint32_t pobj_fork_number(void) { return atomic_load(&pobj_fork_epoch); }

#define TABLE_ENTRY(result, how, name, parameters, arguments) pobj_##name,
static const pobj_table table = {require, POBJ_FUNCTIONS_(TABLE_ENTRY)};

static pobj_unstable_table unstable_table = {POBJ_VERSION, pobj_claim_annex};

int add_capsules(PyObject *module)
{
    if (PyModule_Add(module, "_UNSTABLE_API",
                     PyCapsule_New(&unstable_table, POBJ_UNSTABLE_CAPSULE_NAME, NULL)) < 0)
        return -1;
    return PyModule_Add(module, "_C_API", PyCapsule_New((void *)&table, POBJ_CAPSULE_NAME, NULL));
}
