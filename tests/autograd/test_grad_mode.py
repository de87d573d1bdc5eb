"""What belongs to one thread or task: the grad mode, and tensors' default names."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
from layer_kit import Cube, close, layer, leaf, on_thread, unchanged

import pyobjpreserve.tensor as pt
from pyobjpreserve.testing import race


def test_a_new_thread_starts_afresh():
    packed, x = [], leaf(2)

    def work():
        y = Cube.apply(x) * x
        return pt.is_grad_enabled(), pt.grad(y, x)[0].item()

    with pt.saved_tensors_hooks(packed.append, unchanged), pt.no_grad():
        inherited = contextvars.copy_context()
        assert on_thread(work) == on_thread(lambda: inherited.run(work)) == (True, 32)
        assert (x * x).stop_gradient
    assert not packed

    inside = layer(lambda ctx, x: (x * 1, pt.is_grad_enabled(), on_thread(work)))
    assert inside.apply(x)[1:] == (False, (True, 32))


def test_threads_share_a_context_manager():
    off, x = pt.no_grad(), leaf(1)

    def toggle(enabled):
        with pt.set_grad_enabled(enabled):
            for _ in range(50):
                with off:
                    assert (x * x).stop_gradient
                assert (x * x).requires_grad is enabled

    race(lambda: toggle(True), lambda: toggle(False))


def test_each_task_has_its_own_mode():
    x = leaf(1)

    async def watch():
        seen = set()
        for _ in range(3):
            await asyncio.sleep(0)
            seen.add((x * x).requires_grad)
        return seen

    async def in_block():
        with pt.no_grad():
            return await watch(), await asyncio.to_thread(pt.is_grad_enabled)

    async def main():
        return await asyncio.gather(in_block(), watch(), pt.no_grad(watch)(), watch())

    assert asyncio.run(main()) == [({False}, True), {True}, {False}, {True}]


def test_grad_mode_decorators():
    @pt.no_grad()
    def steps():
        sent = yield pt.is_grad_enabled()
        yield sent, pt.is_grad_enabled()

    generator = steps()
    assert next(generator) is False and pt.is_grad_enabled()
    assert generator.send(1) == (1, False)
    assert pt.no_grad(pt.is_grad_enabled)() is False
    assert pt.no_grad(pt.enable_grad()(pt.is_grad_enabled))() is True
    assert pt.set_grad_enabled(False)(pt.is_grad_enabled)() is False and pt.is_grad_enabled()
    with pytest.raises(ZeroDivisionError), pt.no_grad():
        _ = 1 / 0
    assert pt.is_grad_enabled()


def test_a_decorated_generator_keeps_its_blocks_to_itself():
    @pt.no_grad()
    def steps():
        with pt.enable_grad():
            yield pt.is_grad_enabled()
            yield pt.is_grad_enabled()
        yield pt.is_grad_enabled()

    generator = steps()
    with pt.no_grad():
        assert next(generator) and not pt.is_grad_enabled()
    assert pt.is_grad_enabled() and list(generator) == [True, False]


def test_set_grad_enabled_as_a_call_lasts():
    def work():
        pt.set_grad_enabled(False)
        with pt.enable_grad():
            y = Cube.apply(x)
        y.backward()
        return pt.is_grad_enabled()

    x = leaf(2)
    assert on_thread(work) is False and pt.is_grad_enabled()
    close(x.grad, [12])


def test_names_are_unique_across_threads():
    x = leaf(1)

    def names():
        return [make().name for _ in range(100) for make in (lambda: x * 1, lambda: leaf(1))]

    found = [*names(), *(name for part in race(names, names, names) for name in part)]
    for _ in range(3):  # these may be given the identity of a thread that has ended
        with ThreadPoolExecutor(1) as pool:
            found += pool.submit(names).result()
    assert len(set(found)) == len(found) == 1400
    assert on_thread(lambda: x.name) == x.name


def test_a_task_made_in_a_decorated_function_starts_with_its_mode():
    async def mode():
        return pt.is_grad_enabled()

    async def main():
        task = pt.no_grad(asyncio.create_task)(mode())
        return await task, pt.is_grad_enabled()

    assert asyncio.run(main()) == (False, True)
