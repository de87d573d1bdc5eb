/* A view keeps its buffer while other threads drop the tensor's data or the tensor, and each
 * buffer's deleter runs once. None of it waits for the interpreter. */
#include "harness.h"

#include "tensor/tensor.h"

enum { ROWS = 3, COLUMNS = 4 };

static pobj_object *board;
static _Atomic size_t made, deleted;

static void delete_buffer(void *data, void *context)
{
    CHECK(context == &deleted);
    COUNT(deleted);
    free(data);
}

/* The transpose of all rows but the first. Element n of the buffer is base + n. */
static pobj_object *make_tensor(int64_t base)
{
    const int64_t item = sizeof(int64_t);
    int64_t *data = malloc(ROWS * COLUMNS * sizeof *data);
    CHECK(data);
    for (int64_t i = 0; i < ROWS * COLUMNS; i++)
        data[i] = base + i;
    COUNT(made);
    pobj_object *storage =
        pobj_storage_new(data, ROWS * COLUMNS * sizeof *data, delete_buffer, &deleted);
    const int64_t shape[] = {COLUMNS, ROWS - 1}, strides[] = {item, COLUMNS * item};
    CHECK(!pobj_tensor_new(storage, POBJ_INT64, 2, shape, strides, (COLUMNS + 1) * item));
    pobj_object *tensor = pobj_tensor_new(storage, POBJ_INT64, 2, shape, strides, COLUMNS * item);
    CHECK(tensor);
    pobj_release(storage);
    return tensor;
}

static void check_view(const pobj_tensor_view *view)
{
    CHECK(view->dtype == POBJ_INT64 && view->ndim == 2);
    CHECK(view->shape[0] == COLUMNS && view->shape[1] == ROWS - 1);
    int64_t base = *(int64_t *)pobj_storage_data(view->storage);
    for (int64_t i = 0; i < view->shape[0]; i++)
        for (int64_t j = 0; j < view->shape[1]; j++) {
            char *element = (char *)view->data + i * view->strides[0] + j * view->strides[1];
            CHECK(*(int64_t *)element == base + (j + 1) * COLUMNS + i);
        }
}

static void work(size_t thread, size_t iterations)
{
    (void)thread;
    pobj_field *field = &as_node(board)->child;
    for (size_t i = 0; i < iterations; i++) {
        if (i % 4 == 0) {
            pobj_object *fresh = make_tensor((int64_t)i);
            pobj_field_store(board, field, fresh);
            pobj_release(fresh);
        }
        pobj_object *tensor = pobj_field_load(board, field);
        pobj_tensor_view view;
        int status = pobj_tensor_read(tensor, &view);
        CHECK(status == (view.storage ? POBJ_OK : POBJ_ERR_RELEASED));
        if (random_below(4) == 0) /* release_data() */
            pobj_field_store(tensor, &((pobj_tensor *)tensor)->storage, NULL);
        pobj_release(tensor);
        dawdle();
        if (view.storage)
            check_view(&view);
        pobj_release(view.storage);
    }
    CHECK(waits == 0);
}

/* Refusing extreme geometry must not overflow on the way. */
static void check_extremes(void)
{
    static int64_t cell;
    const int64_t extremes[] = {INT64_MIN, INT64_MIN + 1, -8, 8, INT64_MAX};
    pobj_object *storage = pobj_storage_new(&cell, sizeof cell, NULL, NULL);
    for (size_t i = 0; i < 5; i++)
        for (size_t j = 0; j < 5; j++) {
            const int64_t pair[] = {extremes[i], extremes[j]};
            CHECK(!pobj_tensor_new(storage, POBJ_INT64, 2, pair, NULL, 0));
            CHECK(!pobj_tensor_new(storage, POBJ_INT64, 2, (int64_t[]){2, 2}, pair, 0));
        }
    pobj_release(storage);
}

void stress(size_t iterations)
{
    check_extremes();
    board = node_new(0);
    race(work, iterations);
    pobj_release(board);
    CHECK(deleted == made);
}
