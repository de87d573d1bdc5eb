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

#define TABLE_ENTRY(result, how, name, parameters, arguments) pobj_##name,
static const pobj_table table = {require, POBJ_FUNCTIONS_(TABLE_ENTRY)};

static pobj_unstable_table unstable_table = {
    .version = POBJ_VERSION,
    .storage_type = &pobj_storage_type,
    .tensor_type = &pobj_tensor_type,
    .wrapper_type = &Wrapper_Type,
    .fork_epoch = &pobj_fork_epoch,
    .itemsize = pobj_itemsize,
    .extent = pobj_extent,
    .now = pobj_now,
    .tensor_allocate = pobj_tensor_allocate,
    .mark_hosted = pobj_mark_hosted,
    .wrap_newborn = wrap_newborn,
    .wrap_owned = wrap_owned,
    .read_field = read_field,
    .unbias = refcount_unbias,
    .keep_forever = refcount_keep_forever,
    .is_unique = refcount_is_unique,
    .pace = pace,
};

int add_capsules(PyObject *module)
{
    if (PyModule_Add(module, "_UNSTABLE_API",
                     PyCapsule_New(&unstable_table, POBJ_UNSTABLE_CAPSULE_NAME, NULL)) < 0)
        return -1;
    return PyModule_Add(module, "_C_API", PyCapsule_New((void *)&table, POBJ_CAPSULE_NAME, NULL));
}
