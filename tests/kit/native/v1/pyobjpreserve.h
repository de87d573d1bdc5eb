/* What version 1 of the headers compiled into other people's modules. Never edit it. */
#ifndef PYOBJPRESERVE_H
#define PYOBJPRESERVE_H

#include <stddef.h>
#include <stdint.h>

struct pobj_object {
    uint64_t private_[10];
};

struct _object;

typedef struct pobj_object pobj_object;
typedef struct pobj_type pobj_type;

enum {
    POBJ_OK = 0,
    POBJ_ERR_MEMORY = -1,
    POBJ_ERR_TYPE = -2,
    POBJ_ERR_INDEX = -3,
    POBJ_ERR_RELEASED = -4
};

typedef struct pobj_field {
    uintptr_t private_;
} pobj_field;

typedef struct pobj_field_spec {
    const char *name;
    size_t offset;
    int weak;
    int readonly;
} pobj_field_spec;

typedef struct pobj_type_spec {
    const char *name;
    size_t size;
    const pobj_field_spec *fields;

    int (*init)(pobj_object *self);

    void (*destroy)(pobj_object *self);

    const char *module;
} pobj_type_spec;

enum {
    POBJ_BOOL = 0,
    POBJ_INT8 = 1,
    POBJ_INT16 = 2,
    POBJ_INT32 = 3,
    POBJ_INT64 = 4,
    POBJ_UINT8 = 5,
    POBJ_UINT16 = 6,
    POBJ_UINT32 = 7,
    POBJ_UINT64 = 8,
    POBJ_FLOAT16 = 9,
    POBJ_FLOAT32 = 10,
    POBJ_FLOAT64 = 11,
    POBJ_LONGDOUBLE = 12,
    POBJ_COMPLEX64 = 13,
    POBJ_COMPLEX128 = 14,
    POBJ_SWAPPED = 128
};

enum { POBJ_MAX_DIMS = 64 };

typedef struct pobj_tensor_view {
    pobj_object *storage;
    void *data;
    int dtype;
    int itemsize;
    int readonly;
    int ndim;
    int64_t shape[POBJ_MAX_DIMS];
    int64_t strides[POBJ_MAX_DIMS];
} pobj_tensor_view;

#define POBJ_FIELD(type, member) {#member, offsetof(type, member), 0, 0}
#define POBJ_WEAK_FIELD(type, member) {#member, offsetof(type, member), 1, 0}
#define POBJ_FIELDS_END {NULL, 0, 0, 0}

#define POBJ_API_VERSION 1
#define POBJ_CAPSULE_NAME "pyobjpreserve._runtime._C_API"

#define POBJ_FUNCTIONS_(F)                                                                         \
    F(pobj_object *, return, unwrap, (struct _object * a), (a))                                    \
    F(struct _object *, return, wrap, (pobj_object * a), (a))                                      \
    F(void, , retain, (pobj_object * a), (a))                                                      \
    F(void, , release, (pobj_object * a), (a))                                                     \
    F(void, , weak_retain, (pobj_object * a), (a))                                                 \
    F(void, , weak_release, (pobj_object * a), (a))                                                \
    F(pobj_object *, return, upgrade, (pobj_object * a), (a))                                      \
    F(uint64_t, return, word, (const pobj_object *a), (a))                                         \
    F(size_t, return, live_count, (void), ())                                                      \
    F(const pobj_type *, return, type_declare, (const pobj_type_spec *a), (a))                     \
    F(const pobj_type *, return, type_find, (const char *a), (a))                                  \
    F(const pobj_type *, return, type_of, (const pobj_object *a), (a))                             \
    F(pobj_object *, return, new, (const pobj_type *a), (a))                                       \
    F(pobj_object *, return, field_load, (pobj_object * a, pobj_field * b), (a, b))                \
    F(void, , field_store, (pobj_object * a, pobj_field * b, pobj_object * c), (a, b, c))          \
    F(pobj_object *, return, field_exchange, (pobj_object * a, pobj_field * b, pobj_object * c),   \
      (a, b, c))                                                                                   \
    F(int, return, field_compare_exchange,                                                         \
      (pobj_object * a, pobj_field * b, pobj_object * c, pobj_object * d), (a, b, c, d))           \
    F(pobj_object *, return, list_new, (void), ())                                                 \
    F(int, return, list_append, (pobj_object * a, pobj_object * b), (a, b))                        \
    F(ptrdiff_t, return, list_size, (pobj_object * a), (a))                                        \
    F(pobj_object *, return, list_get, (pobj_object * a, ptrdiff_t b), (a, b))                     \
    F(int, return, list_set, (pobj_object * a, ptrdiff_t b, pobj_object * c), (a, b, c))           \
    F(pobj_object *, return, list_pop, (pobj_object * a, ptrdiff_t b), (a, b))                     \
    F(int, return, list_clear, (pobj_object * a), (a))                                             \
    F(pobj_object *, return, storage_new, (void *a, size_t b, void (*c)(void *, void *), void *d), \
      (a, b, c, d))                                                                                \
    F(void *, return, storage_data, (const pobj_object *a), (a))                                   \
    F(size_t, return, storage_size, (const pobj_object *a), (a))                                   \
    F(pobj_object *, return, tensor_new,                                                           \
      (pobj_object * a, int b, int c, const int64_t *d, const int64_t *e, size_t f),               \
      (a, b, c, d, e, f))                                                                          \
    F(int, return, tensor_read, (pobj_object * a, pobj_tensor_view * b), (a, b))

#define POBJ_MEMBER_(result, how, name, parameters, arguments) result(*fn_##name) parameters;
typedef struct pobj_table {

    int (*require)(unsigned version);
    POBJ_FUNCTIONS_(POBJ_MEMBER_)
} pobj_table;
#undef POBJ_MEMBER_

#ifndef POBJ_BUILDING

__attribute__((weak, visibility("hidden"))) const pobj_table *pobj_table_ = NULL;

#define POBJ_FORWARD_(result, how, name, parameters, arguments)                                    \
    static inline result pobj_##name parameters { how pobj_table_->fn_##name arguments; }
POBJ_FUNCTIONS_(POBJ_FORWARD_)
#undef POBJ_FORWARD_

#ifndef Py_PYTHON_H
__attribute__((visibility("default"))) void *PyCapsule_Import(const char *name, int no_block);
#endif

static inline int pobj_import(void)
{
    const pobj_table *table = (const pobj_table *)PyCapsule_Import(POBJ_CAPSULE_NAME, 0);
    if (!table || table->require(POBJ_API_VERSION) < 0)
        return -1;
    pobj_table_ = table;
    return 0;
}

#ifdef _CFFI_
#define _cffi_init(name, version, context)                                                         \
    (pobj_import() < 0 ? NULL : _cffi_init(name, version, context))
#endif

#endif

#endif
