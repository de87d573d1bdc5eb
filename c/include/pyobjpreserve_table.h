/* Part of pyobjpreserve.h: the function table through which other modules reach the one copy of
 * the library. Entries are only ever added, at the end, and each addition raises POBJ_API_VERSION.
 * The compiler checks this list against the prototypes. */
#ifndef PYOBJPRESERVE_H
#error "include pyobjpreserve.h instead"
#endif

#define POBJ_CAPSULE_NAME "pyobjpreserve._runtime._C_API"

/* F(result, how to return it, name, parameters, arguments) */
#define POBJ_FUNCTIONS_(F)                                                                         \
    F(pobj_object *, return, unwrap, (struct _object * a), (a))                                    \
    F(struct _object *, return, wrap, (pobj_object *a), (a))                                       \
    F(void, , retain, (pobj_object *a), (a))                                                       \
    F(void, , release, (pobj_object *a), (a))                                                      \
    F(void, , weak_retain, (pobj_object *a), (a))                                                  \
    F(void, , weak_release, (pobj_object *a), (a))                                                 \
    F(pobj_object *, return, upgrade, (pobj_object *a), (a))                                       \
    F(uint64_t, return, word, (const pobj_object *a), (a))                                         \
    F(size_t, return, live_count, (void), ())                                                      \
    F(const pobj_type *, return, type_declare, (const pobj_type_spec *a), (a))                     \
    F(const pobj_type *, return, type_find, (const char *a), (a))                                  \
    F(const pobj_type *, return, type_of, (const pobj_object *a), (a))                             \
    F(pobj_object *, return, new, (const pobj_type *a), (a))                                       \
    F(pobj_object *, return, field_load, (pobj_object *a, pobj_field *b), (a, b))                  \
    F(void, , field_store, (pobj_object *a, pobj_field *b, pobj_object *c), (a, b, c))             \
    F(pobj_object *, return, field_exchange, (pobj_object *a, pobj_field *b, pobj_object *c),      \
      (a, b, c))                                                                                   \
    F(int, return, field_compare_exchange,                                                         \
      (pobj_object *a, pobj_field *b, pobj_object *c, pobj_object *d), (a, b, c, d))               \
    F(pobj_object *, return, list_new, (void), ())                                                 \
    F(int, return, list_append, (pobj_object *a, pobj_object *b), (a, b))                          \
    F(ptrdiff_t, return, list_size, (pobj_object *a), (a))                                         \
    F(pobj_object *, return, list_get, (pobj_object *a, ptrdiff_t b), (a, b))                      \
    F(int, return, list_set, (pobj_object *a, ptrdiff_t b, pobj_object *c), (a, b, c))             \
    F(pobj_object *, return, list_pop, (pobj_object *a, ptrdiff_t b), (a, b))                      \
    F(int, return, list_clear, (pobj_object *a), (a))                                              \
    F(pobj_object *, return, storage_new, (void *a, size_t b, void (*c)(void *, void *), void *d), \
      (a, b, c, d))                                                                                \
    F(void *, return, storage_data, (const pobj_object *a), (a))                                   \
    F(size_t, return, storage_size, (const pobj_object *a), (a))                                   \
    F(pobj_object *, return, tensor_new,                                                           \
      (pobj_object *a, int b, int c, const int64_t *d, const int64_t *e, size_t f),                \
      (a, b, c, d, e, f))                                                                          \
    F(int, return, tensor_read, (pobj_object *a, pobj_tensor_view *b), (a, b))                     \
    /* Version 2 */                                                                                \
    F(unsigned, return, api_version, (void), ())                                                   \
    F(const pobj_type *, return, type_define,                                                      \
      (const char *a, size_t b, const pobj_slot *c, const char **d), (a, b, c, d))                 \
    F(pobj_object *, return, cast, (pobj_object *a, const pobj_type *b), (a, b))                   \
    F(pobj_object *, return, new_sized, (const pobj_type *a, size_t b), (a, b))                    \
    F(pobj_object *, return, allocate, (const pobj_type *a, size_t b), (a, b))                     \
    F(void, , publish, (pobj_object *a), (a))                                                      \
    F(void, , discard, (pobj_object *a), (a))                                                      \
    F(void, , object_lock, (pobj_object *a), (a))                                                  \
    F(void, , object_unlock, (pobj_object *a), (a))                                                \
    F(pobj_field, return, edge_new, (pobj_object *a, int b), (a, b))                               \
    F(pobj_field, return, edge_copy, (pobj_field a), (a))                                          \
    F(pobj_field, return, edge_swap, (pobj_field *a, pobj_field b), (a, b))                        \
    F(pobj_object *, return, edge_target, (pobj_field a), (a))                                     \
    F(pobj_object *, return, edge_open, (pobj_field a), (a))                                       \
    F(void, , edge_drop, (pobj_field a), (a))                                                      \
    F(pobj_object *, return, set_new, (void), ())                                                  \
    F(int, return, set_add, (pobj_object *a, pobj_object *b), (a, b))                              \
    F(int, return, set_discard, (pobj_object *a, pobj_object *b), (a, b))                          \
    F(int, return, set_contains, (pobj_object *a, pobj_object *b), (a, b))                         \
    F(ptrdiff_t, return, set_size, (pobj_object *a), (a))                                          \
    F(pobj_object *, return, set_items, (pobj_object *a), (a))                                     \
    F(int, return, set_clear, (pobj_object *a), (a))                                               \
    F(int, return, storage_mark_written, (pobj_object *a), (a))                                    \
    F(pobj_object *, return, unwrap_as, (struct _object * a, const pobj_type *b), (a, b))          \
    F(pobj_object *, return, borrow_as, (struct _object * a, const pobj_type *b), (a, b))          \
    F(pobj_object *, return, box_new, (struct _object * a), (a))                                   \
    F(struct _object *, return, box_get, (pobj_object *a), (a))                                    \
    /* Version 3 */                                                                                \
    F(void, , mark_hosted, (pobj_object *a), (a))                                                  \
    F(pobj_field, return, edge_adopt, (pobj_object *a), (a))                                       \
    F(int, return, extent,                                                                         \
      (size_t a, int b, const int64_t *c, const int64_t *d, int64_t *e, int64_t *f),               \
      (a, b, c, d, e, f))                                                                          \
    F(pobj_object *, return, borrow_if, (struct _object * a, const pobj_type *b), (a, b))          \
    F(struct _object *, return, wrap_new, (pobj_object *a), (a))                                   \
    F(struct _typeobject *, return, wrapper_base, (void), ())                                      \
    F(void, , pace, (void), ())                                                                    \
    F(void, , free_promptly, (struct _object * a), (a))                                            \
    F(void, , keep_forever, (struct _object * a), (a))                                             \
    F(int, return, is_unique, (struct _object * a), (a))                                           \
    F(uint32_t, return, fork_number, (void), ())

#define POBJ_MEMBER_(result, how, name, parameters, arguments) result(*fn_##name) parameters;
typedef struct pobj_table {
    /* 0 if the runtime serves this version of the header; else -1 with ImportError. */
    int (*require)(unsigned version);
    POBJ_FUNCTIONS_(POBJ_MEMBER_)
} pobj_table;
#undef POBJ_MEMBER_

#ifndef POBJ_BUILDING

#ifdef _WIN32
#define POBJ_PER_MODULE_ __declspec(selectany)
#define POBJ_FROM_PYTHON_ __declspec(dllimport)
#else
#define POBJ_PER_MODULE_ __attribute__((weak, visibility("hidden")))
#define POBJ_FROM_PYTHON_ __attribute__((visibility("default")))
#endif

/* All files of one module share it, and no other module sees it. */
POBJ_PER_MODULE_ const pobj_table *pobj_table_ = NULL;

static inline const pobj_table *pobj_imported_(const char *function)
{
    if (!pobj_table_) {
        fprintf(stderr, "pyobjpreserve: %s() was called before this module's pobj_import()\n",
                function);
        abort();
    }
    return pobj_table_;
}

#define POBJ_FORWARD_(result, how, name, parameters, arguments)                                    \
    static inline result pobj_##name parameters                                                    \
    {                                                                                              \
        how pobj_imported_(__func__)->fn_##name arguments;                                         \
    }
POBJ_FUNCTIONS_(POBJ_FORWARD_)
#undef POBJ_FORWARD_

#ifndef Py_PYTHON_H
POBJ_FROM_PYTHON_ void *PyCapsule_Import(const char *name, int no_block);
#endif

/* Attached. 0, or -1 with an exception. */
static inline int pobj_import(void)
{
    const pobj_table *table = (const pobj_table *)PyCapsule_Import(POBJ_CAPSULE_NAME, 0);
    if (!table || table->require(POBJ_API_VERSION) < 0)
        return -1;
    pobj_table_ = table;
    return 0;
}

/* The table that pobj_import() found, or NULL: for a shared library that your module loads. */
static inline const pobj_table *pobj_get_table(void) { return pobj_table_; }

/* Such a library calls this in place of pobj_import(), before it starts any thread. It needs no
 * Python. 0, or -1 if the table is NULL or older than this header. */
static inline int pobj_use_table(const pobj_table *table)
{
    if (!table || table->fn_api_version() < POBJ_API_VERSION)
        return -1;
    pobj_table_ = table;
    return 0;
}

/* A cffi module has no initialiser of its own, so join the one that cffi generates. Importing on
 * first use instead could make a release wait for the interpreter. */
#ifdef _CFFI_
#define _cffi_init(name, version, context)                                                         \
    (pobj_import() < 0 ? NULL : _cffi_init(name, version, context))
#endif

#endif
