/* Floor 6: what Python sees of storages, tensors and nodes, and the module itself. */
#ifndef POBJ_AUTOGRAD_CLASSES_H
#define POBJ_AUTOGRAD_CLASSES_H

#include "passes.h"

/* ---- storage.c ---- */

extern PyMethodDef storage_functions[];
extern PyBufferProcs tensor_buffer;
PyObject *tensor_export(PyObject *self, PyObject *writable);

/* ---- operators.c ---- */

extern PyMethodDef operator_functions[];
extern PyNumberMethods tensor_operators;

/* ---- tensor_base.c, node_base.c ---- */

extern PyTypeObject TensorBase_Type, NodeBase_Type;
extern PyMethodDef tensor_functions[];

#endif
