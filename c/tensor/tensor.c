/* Storages and tensors, which C code can create and read on any thread, with no interpreter.
 *
 * A storage owns a buffer, and a tensor is a storage and a geometry. Behind each struct lies an
 * annex that belongs to the layer above; behind that lies the storage's deleter, or the geometry.
 *
 * Only a tensor's storage field and a storage's version change, so a reader needs no more than one
 * field load. The annex may be claimed while other threads make tensors. */
#include "tensor.h"

typedef void (*deleter_function)(void *data, void *context);

static _Atomic(const pobj_annex *) annex;

bool pobj_claim_annex(const pobj_annex *hooks)
{
    const pobj_annex *owner = NULL;
    return atomic_compare_exchange_strong(&annex, &owner, hooks) || owner == hooks;
}

static void *behind(pobj_object *object) { return (char *)object + object->type->size; }

static void delete_buffer(pobj_object *object)
{
    pobj_storage *storage = (pobj_storage *)object;
    if (storage->host_owned)
        pobj_host_unpin(storage->context);
    else if (storage->has_deleter)
        (*(deleter_function *)behind(object))(storage->data, storage->context);
}

pobj_type pobj_storage_type = {
    .name = "pyobjpreserve.Storage",
    .module = "pyobjpreserve.tensor",
    .size = sizeof(pobj_storage) + POBJ_STORAGE_ANNEX,
    .options = POBJ_FINAL,
    .destroy = delete_buffer,
};

static int init_annex(pobj_object *object)
{
    const pobj_annex *hooks = atomic_load(&annex);
    if (hooks)
        hooks->init((pobj_tensor *)object);
    return 0;
}

static void visit_annex(pobj_object *object, pobj_visitor visitor, void *arg)
{
    const pobj_annex *hooks = atomic_load(&annex);
    if (hooks)
        hooks->visit((pobj_tensor *)object, visitor, arg);
}

static void dispose_annex(pobj_object *object)
{
    const pobj_annex *hooks = atomic_load(&annex);
    if (hooks)
        hooks->dispose((pobj_tensor *)object);
}

pobj_type pobj_tensor_type = {
    .name = "pyobjpreserve.Tensor",
    .module = "pyobjpreserve.tensor",
    .size = sizeof(pobj_tensor) + POBJ_TENSOR_ANNEX,
    .options = POBJ_FINAL,
    .flags = POBJ_LINKED,
    .init = init_annex,
    .visit = visit_annex,
    .dispose = dispose_annex,
    .fields = (const pobj_slot[]){POBJ_EDGE(pobj_tensor, storage, POBJ_HIDDEN)},
    .field_count = 1,
};

size_t pobj_itemsize(int dtype)
{
    static const uint8_t sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, sizeof(long double), 8, 16};
    unsigned code = (unsigned)dtype & ~(unsigned)POBJ_SWAPPED;
    return code < sizeof sizes ? sizes[code] : 0;
}

int pobj_extent(size_t itemsize, int ndim, const int64_t *shape, const int64_t *strides,
                int64_t *low, int64_t *high)
{
    *low = *high = 0;
    for (int i = 0; i < ndim; i++)
        if (shape[i] == 0)
            return true;
    *high = (int64_t)itemsize;
    for (int i = 0; i < ndim; i++) {
        int64_t reach, *end = strides[i] < 0 ? low : high;
        if (pobj_mul_overflows(shape[i] - 1, strides[i], &reach) ||
            pobj_add_overflows(*end, reach, end))
            return false;
    }
    return *low != INT64_MIN;
}

pobj_object *pobj_storage_new(void *data, size_t nbytes, void (*deleter)(void *, void *),
                              void *context)
{
    if ((!data && nbytes) || nbytes > POBJ_MAX_STORAGE_BYTES)
        return NULL;
    pobj_storage *storage = (pobj_storage *)pobj_allocate(&pobj_storage_type, sizeof deleter);
    if (!storage)
        return NULL;
    storage->data = data;
    storage->nbytes = nbytes;
    storage->has_deleter = deleter != NULL;
    *(deleter_function *)behind(&storage->head) = deleter;
    storage->context = context;
    pobj_publish(&storage->head);
    return &storage->head;
}

void *pobj_storage_data(const pobj_object *object)
{
    return pobj_type_of(object) == &pobj_storage_type ? ((const pobj_storage *)object)->data : NULL;
}

size_t pobj_storage_size(const pobj_object *object)
{
    return pobj_type_of(object) == &pobj_storage_type ? ((const pobj_storage *)object)->nbytes : 0;
}

int pobj_storage_mark_written(pobj_object *object)
{
    if (pobj_type_of(object) != &pobj_storage_type)
        return POBJ_ERR_TYPE;
    atomic_fetch_add(&((pobj_storage *)object)->version, 1);
    return POBJ_OK;
}

pobj_object *pobj_tensor_new(pobj_object *storage, int dtype, int ndim, const int64_t *shape,
                             const int64_t *strides, size_t offset)
{
    size_t itemsize = pobj_itemsize(dtype), nbytes = pobj_storage_size(storage);
    if (pobj_type_of(storage) != &pobj_storage_type || !itemsize || ndim < 0 ||
        ndim > POBJ_MAX_DIMS || (ndim && !shape) || offset > nbytes)
        return NULL;
    int64_t packed[POBJ_MAX_DIMS], step = (int64_t)itemsize, low, high;
    for (int i = ndim - 1; i >= 0; i--) {
        packed[i] = step;
        if (shape[i] < 0 || pobj_mul_overflows(step, shape[i] ? shape[i] : 1, &step))
            return NULL;
    }
    if (!strides)
        strides = packed;
    if (!pobj_extent(itemsize, ndim, shape, strides, &low, &high) || (uint64_t)-low > offset ||
        (uint64_t)high > nbytes - offset)
        return NULL;

    pobj_tensor *tensor =
        (pobj_tensor *)pobj_allocate(&pobj_tensor_type, pobj_geometry_size((size_t)ndim));
    if (!tensor)
        return NULL;
    pobj_geometry *geometry = behind(&tensor->head);
    atomic_init(&tensor->geometry, geometry);
    *geometry = (pobj_geometry){.offset = offset, .dtype = (uint8_t)dtype, .ndim = (uint8_t)ndim};
    for (int i = 0; i < ndim; i++) {
        geometry->dims[i] = shape[i];
        geometry->dims[ndim + i] = strides[i];
    }
    tensor->storage = pobj_edge_new(storage, POBJ_STRONG_EDGE);
    init_annex(&tensor->head);
    pobj_publish(&tensor->head);
    return &tensor->head;
}

int pobj_tensor_read(pobj_object *object, pobj_tensor_view *view)
{
    if (view)
        view->storage = NULL;
    if (!view || pobj_type_of(object) != &pobj_tensor_type)
        return POBJ_ERR_TYPE;
    pobj_tensor *tensor = (pobj_tensor *)object;
    view->storage = pobj_field_load(object, &tensor->storage);
    if (!view->storage)
        return POBJ_ERR_RELEASED;
    const pobj_storage *storage = (pobj_storage *)view->storage;
    const pobj_geometry *geometry = atomic_load(&tensor->geometry);
    view->data = storage->data ? storage->data + geometry->offset : NULL;
    view->dtype = geometry->dtype;
    view->itemsize = (int)pobj_itemsize(geometry->dtype);
    view->readonly = storage->readonly;
    view->ndim = geometry->ndim;
    for (int i = 0; i < view->ndim; i++) {
        view->shape[i] = geometry->dims[i];
        view->strides[i] = geometry->dims[view->ndim + i];
    }
    return POBJ_OK;
}
