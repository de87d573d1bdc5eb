"""offload_saved: the budget, what stays, the files, and disks that fail."""

import contextlib
import os
import stat
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest
from layer_kit import Cube, Tanh, close, layer, leaf, on_thread

import pyobjpreserve.tensor as pt
from pyobjpreserve.testing import race

SIZE = 8000  # bytes in each activation
WINDOWS = sys.platform == "win32"
sees_files = pytest.mark.skipif(
    not (WINDOWS or os.path.isdir("/proc/self/fd")), reason="it finds files without names in /proc"
)


@pytest.fixture
def root(tmp_path):
    return tmp_path.resolve()


def files_in(directory):
    """Only on Windows do the files have names, so elsewhere this looks at the open descriptors."""
    if WINDOWS:
        return [entry.stat() for entry in Path(directory).iterdir()]
    found = []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(entry).startswith(directory + os.sep):
                status = entry.stat()
                if os.readlink(entry).startswith(directory + os.sep):  # not reused meanwhile
                    found.append(status)
    return found


def parameter():
    return pt.to_tensor(np.linspace(-1, 1, SIZE // 8), stop_gradient=False)


def chain(x, length, watch=lambda tensor: None):
    for i in range(length):
        x = (Tanh.apply if i % 2 else pt.tanh)(x)
        watch(x)
    return x.sum()


def slope(length):
    x = parameter()
    return pt.grad(chain(x, length), x)[0].tolist()


@pytest.mark.parametrize(("budget", "kept"), [(0, 0), (3, 2), (12, 11), (13, 12)])
def test_the_budget_holds_with_room_for_the_next_and_the_newest_stay(root, budget, kept):
    x, storages = parameter(), []

    def watch(tensor):
        storages.append(weakref.ref(tensor.storage()))
        assert sum(storage() is not None for storage in storages) <= max(budget - 1, 2)

    with pt.offload_saved(root, budget * SIZE):
        loss = chain(x, 12, watch)
    assert [storage() is not None for storage in storages] == [False] * (12 - kept) + [True] * kept
    assert pt.grad(loss, x, retain_graph=True)[0].tolist() == slope(12)
    on_thread(loss.backward)
    assert x.grad.tolist() == slope(12)


@sees_files
def test_parameters_and_held_tensors_stay(root):
    directory, w = tempfile.mkdtemp(dir=root), parameter()
    held = w * 2
    with pt.offload_saved(directory, 0):
        loss = (w * held + w[::-1] * w).sum() + Cube.apply(parameter()).sum()
    assert files_in(directory) == []
    loss.backward()
    close(w.grad, 4 * w.numpy() + 2 * w.numpy()[::-1])


@sees_files
@pytest.mark.parametrize("end", ["backward", "drop"])
def test_files_are_private_and_go_with_their_tensors(root, end):
    directory = tempfile.mkdtemp(dir=root)
    block = pt.offload_saved(directory, 0)
    with block:
        loss = chain(parameter(), 5)
    files = files_in(directory)
    assert [file.st_size for file in files] == [SIZE] * 5
    if not WINDOWS:
        assert {(stat.S_IMODE(file.st_mode), file.st_nlink) for file in files} == {(0o600, 0)}
        assert os.listdir(directory) == []
    if end == "backward":
        loss.backward()
    else:
        del loss
    assert files_in(directory) == []


@sees_files
@pytest.mark.iterations(1)
def test_many_tensors_share_few_descriptors(root):
    directory, x = tempfile.mkdtemp(dir=root), leaf(0.5)
    with pt.offload_saved(directory, 0):
        loss = chain(x, 500)
    files = files_in(directory)
    assert len(files) < 100 and sum(file.st_size for file in files) == 500 * 8
    assert pt.grad(loss, x)[0].item() == pt.grad(chain(x, 500), x)[0].item()


@sees_files
def test_a_storage_that_several_nodes_save_is_written_once(root):
    def model(x):
        h = pt.exp(x)
        return pt.sin(h[::-2]).sum() + (h * h).sum() + Cube.apply(h.reshape([10, -1]).T).sum()

    directory, x = tempfile.mkdtemp(dir=root), parameter()
    with pt.offload_saved(directory, 0):
        loss = model(x)
    assert [file.st_size for file in files_in(directory)] == [SIZE]
    assert pt.grad(loss, x)[0].tolist() == pt.grad(model(x), x)[0].tolist()


def test_masks_empty_tensors_and_released_ones(root):
    def model(x):
        h = x.astype("float32") * 2
        y = pt.where(h > 0, h * h, 0).sum() + pt.exp(x[:0]).sum() + pt.exp(x.sum())
        h.release_data()
        return y

    x = parameter()
    with pt.offload_saved(root, 0):
        loss = model(x)
    assert pt.grad(loss, x)[0].tolist() == pt.grad(model(x), x)[0].tolist()


@pytest.mark.parametrize("dropped", [False, True])
def test_a_write_after_saving_is_noticed(root, dropped):
    with pt.offload_saved(root, 0):
        h = parameter() * 1
        y = pt.sin(h)
        h.add_(1)
        if dropped:
            del h
    with pytest.raises(RuntimeError, match="sin.*version 0.*version 1"):
        y.backward()


def test_threads_share_one_budget(root):
    block = pt.offload_saved(root, 2 * SIZE)

    def work():
        x = parameter()
        with block:
            loss = chain(x, 8)
        return pt.grad(loss, x)[0].tolist()

    assert race(work, work, work, rounds=3) == [slope(8)] * 3


def test_bad_arguments(root):
    with pytest.raises(ValueError, match="negative"):
        pt.offload_saved(root, -1)
    with pytest.raises(TypeError):
        pt.offload_saved(root, 1.5)
    with (
        pytest.raises(FileNotFoundError, match="cannot offload.*missing"),
        pt.offload_saved(root / "missing", 0),
    ):
        pytest.fail("the block was entered")


@pytest.mark.skipif(WINDOWS, reason="a directory with open files cannot be removed")
def test_a_directory_that_vanishes_loses_nothing(root):
    directory, x = tempfile.mkdtemp(dir=root), parameter()
    with pytest.raises(OSError, match="still in memory"), pt.offload_saved(directory, 0):
        loss = chain(x, 4)
        os.rmdir(directory)
    loss.backward()
    assert x.grad.tolist() == slope(4)


FULL_DISK = """
import errno, resource, sys
import numpy as np
import pyobjpreserve.tensor as pt

x = pt.to_tensor(np.linspace(-1, 1, 1000), stop_gradient=False)
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
y, steps = x, 0
try:
    with pt.offload_saved(sys.argv[1], 0):
        for steps in range(10):
            y = pt.tanh(y)
except OSError as error:
    assert error.errno == errno.EFBIG and error.filename == sys.argv[1], error
    print(error.strerror)
plain = x
for _ in range(steps):
    plain = pt.tanh(plain)
assert 0 < steps < 9 and pt.grad(y, x)[0].tolist() == pt.grad(plain, x)[0].tolist()
"""


@pytest.mark.thread_unsafe(reason="starts a subprocess")
@pytest.mark.iterations(1)
@pytest.mark.skipif(WINDOWS, reason="there is no limit on file size to set")
def test_a_full_disk_loses_nothing(root):
    command = [sys.executable, "-W", "error", "-c", FULL_DISK, str(root)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert "cannot offload" in done.stdout and "still in memory" in done.stdout
    assert os.listdir(root) == []


FORK = """
import os, sys
import pyobjpreserve.tensor as pt

def chain(y, length):
    for _ in range(length):
        y = pt.sin(y) * 1.1
    return y

x = pt.to_tensor([3.0, 4.0], stop_gradient=False)
offload, (wait, go) = pt.offload_saved(sys.argv[1], 0), os.pipe()
with offload:
    kept = chain(x, 71)  # enough that storages share files
child = os.fork()
if not child:
    os.read(wait, 1)
with offload:
    y = chain(x * (2 if child else 9), 4)
if not child:
    os._exit(0)
os.write(go, b".")
assert os.waitpid(child, 0)[1] == 0
assert pt.grad(y, x)[0].tolist() == pt.grad(chain(x * 2, 4), x)[0].tolist()
"""


@pytest.mark.thread_unsafe(reason="starts a subprocess")
@pytest.mark.iterations(1)
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork() here")
def test_a_forked_child_does_not_write_to_its_parents_files(root):
    command = [sys.executable, "-c", FORK, str(root)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


def test_the_rows_of_one_storage_share_one_read_and_do_not_keep_it(root):
    seen, reads, kept = [], [], []

    def forward(ctx, row):
        ctx.save_for_backward(row)
        return row * row

    def backward(ctx, g):
        (row,) = ctx.saved_tensor()
        if not seen or seen[-1]() is not row.storage():
            reads.append(1)
        seen.append(weakref.ref(row.storage()))
        return 2 * g * row

    x, square = parameter(), layer(forward, backward)
    x.register_hook(lambda _: kept.append(seen[-1]() is not None))
    with pt.offload_saved(root, 0):
        y = pt.concat([square.apply(row) for row in (x * 1).reshape([50, -1])])
    close(pt.grad(y, x, retain_graph=True)[0], 2 * x.numpy())
    assert (len(reads), kept) == (1, [False])
