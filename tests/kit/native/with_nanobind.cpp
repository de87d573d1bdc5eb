#include <pyobjpreserve_nanobind.hpp>

#include "shape_functions.hpp"

NB_MODULE(with_nanobind, module)
{
    if (pobj_import() < 0)
        throw nanobind::python_error();
    add_shape_functions(module, "with_nanobind.");
}
