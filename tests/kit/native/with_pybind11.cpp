#include <pyobjpreserve_pybind11.hpp>

#include "shape_functions.hpp"

PYBIND11_MODULE(with_pybind11, module, pybind11::mod_gil_not_used())
{
    if (pobj_import() < 0)
        throw pybind11::error_already_set();
    add_shape_functions(module, "with_pybind11.");
}
