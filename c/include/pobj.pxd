# The C API for Cython: `from pobj cimport *`, with pyobjpreserve.get_include() on both include
# paths. Call pobj_import() once. pyobjpreserve.h has the ownership and thread rules.
from libc.stddef cimport ptrdiff_t
from cpython.object cimport PyTypeObject
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t


cdef extern from "pyobjpreserve.h" nogil:
    ctypedef struct pobj_object:
        pass
    ctypedef struct pobj_type:
        pass
    ctypedef struct pobj_table:
        pass

    const uint64_t POBJ_WRAPPED
    enum:
        POBJ_API_VERSION
        POBJ_OK
        POBJ_ERR_MEMORY
        POBJ_ERR_TYPE
        POBJ_ERR_INDEX
        POBJ_ERR_RELEASED
        POBJ_STRONG_EDGE
        POBJ_WEAK_EDGE
        POBJ_OWNER_EDGE
        POBJ_READONLY
        POBJ_HIDDEN
        POBJ_BOXED
        POBJ_MADE_IN_C
        POBJ_DESTROY_DETACHED
        POBJ_DESTROY_ATTACHED
        POBJ_SLOT_END
        POBJ_SLOT_BASE
        POBJ_SLOT_MODULE
        POBJ_SLOT_OPTIONS
        POBJ_SLOT_INIT
        POBJ_SLOT_DESTROY
        POBJ_SLOT_VISIT
        POBJ_SLOT_DISPOSE
        POBJ_SLOT_EDGE
        POBJ_SLOT_MEMBER
        POBJ_SLOT_METHODS
        POBJ_SLOT_GETSETS
        POBJ_BOOL
        POBJ_INT8
        POBJ_INT16
        POBJ_INT32
        POBJ_INT64
        POBJ_UINT8
        POBJ_UINT16
        POBJ_UINT32
        POBJ_UINT64
        POBJ_FLOAT16
        POBJ_FLOAT32
        POBJ_FLOAT64
        POBJ_LONGDOUBLE
        POBJ_COMPLEX64
        POBJ_COMPLEX128
        POBJ_SWAPPED
        POBJ_MAX_DIMS

    ctypedef struct pobj_field:
        uintptr_t private_

    ctypedef struct pobj_field_spec:
        const char *name
        size_t offset
        int weak
        int readonly

    ctypedef struct pobj_type_spec:
        const char *name
        size_t size
        const pobj_field_spec *fields
        int (*init)(pobj_object *self) noexcept nogil
        void (*destroy)(pobj_object *self) noexcept nogil
        const char *module

    ctypedef struct pobj_slot:
        int kind
        int flags
        const char *name
        size_t offset
        int dtype
        const void *data
        void (*function)() noexcept nogil

    ctypedef struct pobj_tensor_view:
        pobj_object *storage
        void *data
        int dtype
        int itemsize
        int readonly
        int ndim
        int64_t shape[64]
        int64_t strides[64]

    ctypedef void (*pobj_visitor)(pobj_field *edge, const char *label, int64_t index, void *arg) noexcept nogil

    void pobj_retain(pobj_object *obj)
    void pobj_release(pobj_object *obj)
    void pobj_weak_retain(pobj_object *obj)
    void pobj_weak_release(pobj_object *obj)
    pobj_object *pobj_upgrade(pobj_object *obj)
    uint64_t pobj_word(const pobj_object *obj)
    size_t pobj_live_count()
    const pobj_type *pobj_type_declare(const pobj_type_spec *spec)
    const pobj_type *pobj_type_find(const char *name)
    const pobj_type *pobj_type_of(const pobj_object *obj)
    pobj_object *pobj_new(const pobj_type *type)
    const pobj_type *pobj_type_define(const char *name, size_t size, const pobj_slot *slots, const char **why)
    pobj_object *pobj_cast(pobj_object *obj, const pobj_type *type)
    pobj_object *pobj_new_sized(const pobj_type *type, size_t extra)
    pobj_object *pobj_allocate(const pobj_type *type, size_t extra)
    void pobj_publish(pobj_object *obj)
    void pobj_discard(pobj_object *obj)
    void pobj_object_lock(pobj_object *obj)
    void pobj_object_unlock(pobj_object *obj)
    pobj_field pobj_edge_new(pobj_object *value, int kind)
    pobj_field pobj_edge_copy(pobj_field edge)
    pobj_field pobj_edge_swap(pobj_field *place, pobj_field edge)
    pobj_object *pobj_edge_target(pobj_field edge)
    pobj_object *pobj_edge_open(pobj_field edge)
    void pobj_edge_drop(pobj_field edge)
    pobj_object *pobj_field_load(pobj_object *owner, pobj_field *field)
    void pobj_field_store(pobj_object *owner, pobj_field *field, pobj_object *value)
    pobj_object *pobj_field_exchange(pobj_object *owner, pobj_field *field, pobj_object *value)
    int pobj_field_compare_exchange(pobj_object *owner, pobj_field *field, pobj_object *expected, pobj_object *value)
    pobj_object *pobj_list_new()
    int pobj_list_append(pobj_object *list, pobj_object *item)
    ptrdiff_t pobj_list_size(pobj_object *list)
    pobj_object *pobj_list_get(pobj_object *list, ptrdiff_t index)
    int pobj_list_set(pobj_object *list, ptrdiff_t index, pobj_object *item)
    pobj_object *pobj_list_pop(pobj_object *list, ptrdiff_t index)
    int pobj_list_clear(pobj_object *list)
    pobj_object *pobj_set_new()
    int pobj_set_add(pobj_object *set, pobj_object *item)
    int pobj_set_discard(pobj_object *set, pobj_object *item)
    int pobj_set_contains(pobj_object *set, pobj_object *item)
    ptrdiff_t pobj_set_size(pobj_object *set)
    pobj_object *pobj_set_items(pobj_object *set)
    int pobj_set_clear(pobj_object *set)
    pobj_object *pobj_storage_new(void *data, size_t nbytes, void (*deleter)(void *data, void *context) noexcept nogil, void *context)
    void *pobj_storage_data(const pobj_object *storage)
    size_t pobj_storage_size(const pobj_object *storage)
    int pobj_storage_mark_written(pobj_object *storage)
    pobj_object *pobj_tensor_new(pobj_object *storage, int dtype, int ndim, const int64_t *shape, const int64_t *strides, size_t offset)
    int pobj_tensor_read(pobj_object *tensor, pobj_tensor_view *view)
    int pobj_extent(size_t itemsize, int ndim, const int64_t *shape, const int64_t *strides, int64_t *low, int64_t *high)
    void pobj_mark_hosted(pobj_object *obj)
    pobj_field pobj_edge_adopt(pobj_object *owned)
    uint32_t pobj_fork_number()
    unsigned pobj_api_version()
    const pobj_table *pobj_get_table()
    int pobj_use_table(const pobj_table *table)

cdef extern from "pyobjpreserve.h":
    int pobj_import() except -1
    pobj_object *pobj_unwrap(object wrapper) except NULL
    object pobj_wrap(pobj_object *obj)
    pobj_object *pobj_unwrap_as(object wrapper, const pobj_type *type) except NULL
    pobj_object *pobj_borrow_as(object wrapper, const pobj_type *type) except NULL
    pobj_object *pobj_box_new(object value) except NULL
    object pobj_box_get(pobj_object *box)
    pobj_object *pobj_borrow_if(object value, const pobj_type *type)
    object pobj_wrap_new(pobj_object *allocated)
    PyTypeObject *pobj_wrapper_base()
    void pobj_pace()
    void pobj_free_promptly(object value)
    void pobj_keep_forever(object value)
    int pobj_is_unique(object value)
