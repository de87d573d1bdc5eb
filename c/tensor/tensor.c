/* Creating and reading storages and tensors from any thread. */
#include "tensor.h"

static void delete_buffer(pobj_object *object)
{
    pobj_storage *storage = (pobj_storage *)object;
    if (storage->host_owned)
        pobj_host_unpin(storage->context);
    else if (storage->has_deleter)
        storage->deleter[0](storage->data, storage->context);
}

pobj_type pobj_storage_type = {
    .name = "pyobjpreserve.Storage",
    .module = "pyobjpreserve.tensor",
    .size = sizeof(pobj_storage),
    .options = POBJ_FINAL,
    .destroy = delete_buffer,
};

static int number_tensor(pobj_object *object)
{
    ((pobj_tensor *)object)->made = pobj_now();
    return 0;
}

static void drop_geometry(pobj_object *object)
{
    pobj_tensor *tensor = (pobj_tensor *)object;
    pobj_geometry *geometry = atomic_load(&tensor->geometry);
    if (geometry && pobj_layout(geometry))
        pobj_host_unpin(pobj_layout(geometry));
    if (tensor->own_geometry)
        free(geometry);
}

static const pobj_slot tensor_fields[] = {
    POBJ_EDGE(pobj_tensor, storage, POBJ_HIDDEN),
    POBJ_EDGE(pobj_tensor, grad, POBJ_HIDDEN),
    POBJ_EDGE(pobj_tensor, grad_fn, POBJ_HIDDEN),
};

pobj_type pobj_tensor_type = {
    .name = "pyobjpreserve.Tensor",
    .module = "pyobjpreserve.tensor",
    .size = sizeof(pobj_tensor),
    .options = POBJ_FINAL,
    .flags = POBJ_LINKED,
    .init = number_tensor,
    .dispose = drop_geometry,
    .fields = tensor_fields,
    .field_count = sizeof tensor_fields / sizeof *tensor_fields,
};

/* A counter that all threads shared would slow each of them down, so a clock orders their moments.
 */
pobj_moment pobj_now(void)
{
    static _Alignas(128) _Atomic uint64_t ranges;
    static POBJ_THREAD_LOCAL uint64_t next;
    uint64_t serial = next;
    if (POBJ_UNLIKELY(serial % ((uint64_t)1 << POBJ_SERIAL_BITS) == 0))
        serial = atomic_fetch_add(&ranges, 1) << POBJ_SERIAL_BITS;
    next = serial + 1;
    return (pobj_moment){serial, atomic_load(&ranges) > 1 ? pobj_clock() : 0};
}

size_t pobj_itemsize(int dtype)
{
    static const uint8_t sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, sizeof(long double), 8, 16};
    unsigned code = (unsigned)dtype & ~(unsigned)POBJ_SWAPPED;
    return code < sizeof sizes ? sizes[code] : 0;
}

bool pobj_extent(size_t itemsize, int ndim, const int64_t *shape, const int64_t *strides,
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
    storage->deleter[0] = deleter;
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

pobj_tensor *pobj_tensor_allocate(int room)
{
    size_t size = pobj_geometry_size((size_t)room);
    pobj_tensor *tensor = (pobj_tensor *)pobj_allocate(&pobj_tensor_type, size);
    if (tensor) {
        tensor->made = pobj_now();
        atomic_init(&tensor->geometry, (pobj_geometry *)(tensor + 1));
    }
    return tensor;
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

    pobj_tensor *tensor = pobj_tensor_allocate(ndim);
    if (!tensor)
        return NULL;
    pobj_geometry *geometry = atomic_load(&tensor->geometry);
    *geometry = (pobj_geometry){.offset = offset, .dtype = (uint8_t)dtype, .ndim = (uint8_t)ndim};
    for (int i = 0; i < ndim; i++) {
        geometry->dims[i] = shape[i];
        geometry->dims[ndim + i] = strides[i];
    }
    tensor->storage = pobj_edge_new(storage, POBJ_STRONG_EDGE);
    tensor->rewrites = atomic_load(&((pobj_storage *)storage)->rewrites);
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
