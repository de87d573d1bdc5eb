/* What the unstable table offers of c/tensor; pyobjpreserve_unstable.h describes each function. */
#ifndef POBJ_TENSOR_H
#define POBJ_TENSOR_H

#include "../core/core.h"

size_t pobj_itemsize(int dtype);
bool pobj_extent(size_t itemsize, int ndim, const int64_t *shape, const int64_t *strides,
                 int64_t *low, int64_t *high);
pobj_moment pobj_now(void);
pobj_tensor *pobj_tensor_allocate(int room);

#endif
