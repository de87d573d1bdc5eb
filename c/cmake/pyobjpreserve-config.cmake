# find_package(pyobjpreserve CONFIG) gives two targets:
#   pyobjpreserve::headers     for an extension module, which calls pobj_import();
#   pyobjpreserve::standalone  for a program with no Python: the library itself, built statically.
# `python -m pyobjpreserve --cmake-dir` prints the value for pyobjpreserve_DIR.
if(TARGET pyobjpreserve::headers)
  return()
endif()
get_filename_component(_pobj_package "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)

add_library(pyobjpreserve::headers INTERFACE IMPORTED GLOBAL)
target_include_directories(pyobjpreserve::headers INTERFACE "${_pobj_package}/include")

enable_language(C)
find_package(Threads REQUIRED)
file(GLOB _pobj_sources "${_pobj_package}/c/*/*.c")
add_library(pyobjpreserve_standalone STATIC EXCLUDE_FROM_ALL ${_pobj_sources})
add_library(pyobjpreserve::standalone ALIAS pyobjpreserve_standalone)
set_target_properties(pyobjpreserve_standalone PROPERTIES C_STANDARD 11 POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(pyobjpreserve_standalone PUBLIC POBJ_STANDALONE)
target_link_libraries(pyobjpreserve_standalone PUBLIC pyobjpreserve::headers Threads::Threads)
if(MSVC)
  target_compile_options(pyobjpreserve_standalone PRIVATE /experimental:c11atomics)
endif()
