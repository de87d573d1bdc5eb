"""Chipmunk2D, whose cpSpaceFree() walks bodies that it does not own."""

import gc

import pytest

import pyobjpreserve as po


@pytest.mark.thread_unsafe(reason="drives the collector")
@pytest.mark.parametrize("bodies_first", [False, True])
@pytest.mark.parametrize("bodies_closed", [False, True])
@pytest.mark.parametrize("holder", [list, po.RefList])
def test_in_garbage_a_space_is_freed_before_its_bodies(
    library, bodies_first, bodies_closed, holder
):
    path, order = library("chipmunk"), []
    ffi = pytest.importorskip("cffi").FFI()
    ffi.cdef("void *cpSpaceNew(void); void cpSpaceFree(void *); void cpBodyFree(void *);")
    ffi.cdef("void *cpBodyNew(double, double); void *cpSpaceAddBody(void *, void *);")
    lib = ffi.dlopen(path)

    class Space(po.Handle, free=lambda p: (order.append("space"), lib.cpSpaceFree(p))):
        bodies = po.Field()

    class Body(po.Handle, free=lambda p: (order.append("body"), lib.cpBodyFree(p))):
        pass

    world = holder()
    space = None if bodies_first else Space(lib.cpSpaceNew())
    bodies = po.RefSet(Body(lib.cpBodyNew(1, 1)) for _ in range(50))
    space = space or Space(lib.cpSpaceNew())
    space.bodies = bodies
    world.append(space)
    for body in bodies:
        lib.cpSpaceAddBody(space.pointer, body.pointer)
        body.world = world  # which makes it all cyclic garbage
        if bodies_closed:
            body.close()
    del world, space, bodies, body
    gc.collect()
    assert order == ["space"] + ["body"] * 50
