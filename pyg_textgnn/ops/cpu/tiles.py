"""Multithreaded evaluation of linear expressions on a CPU, in cache-sized row tiles.

A `TiledOperation` defines the per-tile forward and backward computation on the expressions' values. Wide
intermediates, such as GRU gates, are saved for backward only up to `MAX_SAVED_VALUES`.
"""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pyg_textgnn.ops.cpu.loops import add_rows
from pyg_textgnn.ops.cpu.matrix_product import multiply
from pyg_textgnn.ops.cpu.sparse import SparseMatrix

T = TypeVar("T")

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# torch's OpenMP threads spin-wait for milliseconds after each operator, and would compete with a separate
# thread pool. So tasks run on them, through the call that `#pragma omp parallel` compiles to.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_OPENMP_PROCESS_ID = os.getpid()  # A forked child has no OpenMP threads, and would deadlock.
_is_in_task = ContextVar("is_in_task", default=False)


def get_thread_count() -> int:
    """Return the number of threads that `run_in_parallel` would use. Its tasks do not nest."""
    return 1 if _is_in_task.get() else torch.get_num_threads()


def run_in_parallel(function: Callable[[T], None], parts: Sequence[T]) -> None:
    """Call `function` on each of `parts` in parallel. It should release the GIL.

    After an error no further part starts, and the error of the earliest part is raised.
    """
    num_threads = min(len(parts), get_thread_count())
    if num_threads <= 1:
        for part in parts:
            function(part)
        return
    pending = enumerate(parts)
    errors: dict[int, BaseException] = {}

    def process_parts() -> Iterator[None]:
        index = -1
        try:
            yield
            _is_in_task.set(True)
            while not errors and (item := next(pending, None)):
                index = item[0]
                function(item[1])
        except BaseException as error:  # Exceptions cannot propagate through C.
            errors[index] = error

    # A pending Ctrl-C is raised on entry to a Python function, where ctypes would discard it. So each thread
    # instead resumes a generator that is already inside its `try`, by calling only built-in functions.
    tasks = [process_parts() for _ in range(torch.get_num_threads())]
    for task in tasks:
        next(task, None)
    resume_task = partial(next, map(next, tasks))
    if _gomp_parallel is None or os.getpid() != _OPENMP_PROCESS_ID:
        with ThreadPoolExecutor(num_threads - 1) as pool:
            pool.map(resume_task, range(len(tasks) - 1))
            copy_context().run(resume_task, None)
    else:
        copy_context().run(_gomp_parallel, _Task(resume_task), None, len(tasks), 0)
    if errors:
        raise errors[min(errors)]


TILE_VALUES = 144 * 1024  # The elements per tile of an operation's widest expression.
MAX_SAVED_VALUES = 2**24  # Above this total size, the backward pass recomputes each tile.
MIN_WORK_PER_THREAD = 2**23  # The multiplications that amortize starting one more thread.
_ENTRY_COST = 12  # The cost of a sparse entry, relative to a dense one.
_ELEMENT_COST = 64  # The cost of memory traffic and elementwise work, per element of the widest expression.


class MatmulTerm(NamedTuple):
    """`matrix @ x @ weight`. None is the identity. A nested `x` needs a weight and no matrix."""

    x: "Tensor | LinearExpression"
    matrix: SparseMatrix | None = None
    weight: Tensor | None = None


class LinearExpression(NamedTuple):
    """The sum of `terms` and `bias`."""

    terms: Sequence[MatmulTerm]
    bias: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        x, matrix, weight = self.terms[0]
        return x.shape[0] if matrix is None else len(matrix), (x if weight is None else weight).shape[1]

    def iter_tensors(self) -> Iterator[Tensor]:
        for x, _, weight in self.terms:
            yield from x.iter_tensors() if isinstance(x, LinearExpression) else [x]
            if weight is not None:
                yield weight
        if self.bias is not None:
            yield self.bias


class _IndexedTerm(NamedTuple):
    """A term that refers to tensors by index, so that only autograd keeps them alive.

    With a `weight`, `x` is the `_IndexedExpression` that it multiplies. Otherwise it is a tensor index.
    """

    x: Any
    matrix: SparseMatrix | None
    weight: int | None


class _IndexedExpression(NamedTuple):
    terms: list[_IndexedTerm]
    bias: int | None
    width: int
    has_product: bool
    is_tensor: bool  # Whether the expression is a single unmodified tensor.


class TileWorker:
    """One thread's part of an operation: the `rows` that it computes, in `tiles`."""

    def __init__(self, index: int, rows: slice, tile_rows: int, use_bf16: bool) -> None:
        self.index = index
        self.rows = rows
        self.tiles = [
            slice(i, min(i + tile_rows, rows.stop)) for i in range(rows.start, rows.stop, tile_rows)
        ]
        self.use_bf16 = use_bf16
        self.saves_values = False
        self.saved: dict[tuple[int, int], np.ndarray] = {}  # Keyed by expression id and tile start.
        # Set only during a pass, and keyed by tensor index: the array, a weight's transpose, and this
        # worker's gradient rows with their offset.
        self.arrays: list[Any] = []
        self.transposed: dict[int, np.ndarray] = {}
        self.grads: dict[int, tuple[np.ndarray, int]] = {}
        self.uninitialized: set[tuple[int, int]] = set()  # The unwritten (tensor, tile) gradients.

    def evaluate(
        self, expression: _IndexedExpression, tile: slice, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the rows `tile` of `expression`, as a view if it is a single tensor."""
        if expression.is_tensor and out is None:
            return self.arrays[expression.terms[0].x][tile]
        if self.saved and (id(expression), tile.start) in self.saved:
            return self.saved.pop((id(expression), tile.start))
        if out is None:
            out = np.empty((tile.stop - tile.start, expression.width), np.float32)
        accumulator = (
            _get_zero_row(expression.width) if expression.bias is None else self.arrays[expression.bias][None]
        )
        for term in expression.terms:
            if term.weight is not None:
                multiply(
                    self._evaluate_operand(term, tile),
                    self.arrays[term.weight],
                    accumulator,
                    out,
                    self.use_bf16,
                    False,
                )
            elif term.matrix is not None:
                term.matrix.gather(tile, self.arrays[term.x], accumulator, out)
            else:
                np.add(self.arrays[term.x][tile], accumulator, out=out)
            accumulator = out
        return out

    def evaluate_and_save(self, expression: _IndexedExpression, tile: slice) -> np.ndarray:
        """Call :meth:`evaluate`, and save the result for the backward pass if memory permits."""
        value = self.evaluate(expression, tile)
        if self.saves_values and expression.has_product:  # Gathering again is cheap.
            self.saved[id(expression), tile.start] = value
        return value

    def _evaluate_operand(self, term: _IndexedTerm, tile: slice) -> np.ndarray:
        """Return the left operand of the term's matrix product."""
        value = self.evaluate(term.x, tile)
        if self.saves_values and not term.x.is_tensor:
            self.saved[id(term.x), tile.start] = value
        return value

    def add_gradient(self, expression: _IndexedExpression, tile: slice, grad: np.ndarray) -> None:
        """Backpropagate `grad`, the gradient of `expression` in `tile`, to its tensors."""
        if expression.bias in self.grads:
            add_rows(grad, self.grads[expression.bias][0])
        for term in expression.terms:
            if term.weight is not None:
                self._backpropagate_matmul(term, tile, grad)
            elif term.x in self.grads and term.matrix is not None:
                term.matrix.scatter(tile, grad, *self.grads[term.x])
            elif term.x in self.grads:
                x_grad, is_uninitialized = self._get_gradient_tile(term.x, tile)
                if is_uninitialized:
                    x_grad[:] = grad
                else:
                    x_grad += grad

    def _backpropagate_matmul(self, term: _IndexedTerm, tile: slice, grad: np.ndarray) -> None:
        operand = term.x
        assert term.weight is not None
        if term.weight in self.grads:
            weight_grad = self.grads[term.weight][0]
            multiply(self.evaluate(operand, tile), grad, weight_grad, weight_grad, self.use_bf16, True)
        zeros = _get_zero_row(operand.width)
        if not operand.is_tensor:
            operand_grad = np.empty((len(grad), operand.width), np.float32)
            multiply(grad, self.transposed[term.weight], zeros, operand_grad, self.use_bf16, False)
            self.add_gradient(operand, tile, operand_grad)
        elif operand.terms[0].x in self.grads:
            x_grad, is_uninitialized = self._get_gradient_tile(operand.terms[0].x, tile)
            accumulator = zeros if is_uninitialized else x_grad
            multiply(grad, self.transposed[term.weight], accumulator, x_grad, self.use_bf16, False)

    def _get_gradient_tile(self, tensor: int, tile: slice) -> tuple[np.ndarray, bool]:
        """Return a tile of a tensor's gradient, and whether it is uninitialized."""
        rows, first = self.grads[tensor]
        is_uninitialized = (tensor, tile.start) in self.uninitialized
        self.uninitialized.discard((tensor, tile.start))
        return rows[tile.start - first : tile.stop - first], is_uninitialized


@lru_cache(maxsize=64)
def _get_zero_row(width: int) -> np.ndarray:
    return np.zeros((1, width), np.float32)


class TiledOperation:
    """A function of expressions with equal row counts. The base class evaluates a single expression.

    A subclass implements the two passes over a worker's tiles. An instance serves one call.
    """

    reads_output = False  # Whether the backward pass needs the result.

    def __call__(self, *expressions: LinearExpression) -> Tensor:
        tensors_by_id = {
            id(tensor): tensor for expression in expressions for tensor in expression.iter_tensors()
        }
        tensors = list(tensors_by_id.values())
        if any(not tensor.is_cpu or tensor.dtype != torch.float32 for tensor in tensors):
            raise ValueError("the network and its inputs must have the same device and dtype")
        self.num_rows = expressions[0].shape[0]
        self.terms: list[_IndexedTerm] = []  # Those of all sums, inner ones included.
        self.cost = 0
        self.expressions = [
            self._index_tensors(expression, list(tensors_by_id)) for expression in expressions
        ]

        use_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
        depth = max((term.x.width for term in self.terms if term.weight is not None), default=0)
        width = max(depth, *(expression.width for expression in self.expressions))
        tile_rows = 2 * max(1, TILE_VALUES // width // 2)  # A product in bf16 sums an even number of terms.
        self.cost += _ELEMENT_COST * self.num_rows * width
        boundaries = self.partition_rows(max(1, min(get_thread_count(), self.cost // MIN_WORK_PER_THREAD)))
        self.workers = [
            TileWorker(i, slice(*ends), tile_rows, use_bf16) for i, ends in enumerate(pairwise(boundaries))
        ]
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return self.run_forward(tensors, save=False)
        return _TiledFunction.apply(self, self.num_rows * width <= MAX_SAVED_VALUES, *tensors)

    def partition_rows(self, num_threads: int) -> list[int]:
        """Return the `num_threads + 1` boundaries of the workers' row ranges."""
        return [self.num_rows * i // num_threads for i in range(num_threads + 1)]

    def allocate_output(self) -> Tensor:
        return torch.empty(self.num_rows, self.expressions[0].width, dtype=torch.float32, device="cpu")

    def forward(self, worker: TileWorker, out: np.ndarray) -> None:
        for tile in worker.tiles:
            worker.evaluate(self.expressions[0], tile, out[tile])

    def backward(self, worker: TileWorker, out: Any, grad: np.ndarray) -> None:
        for tile in worker.tiles:
            worker.add_gradient(self.expressions[0], tile, grad[tile])

    def run_forward(self, tensors: Sequence[Tensor], save: bool) -> Tensor:
        arrays = [np.ascontiguousarray(tensor.numpy(force=True)) for tensor in tensors]
        self.weights = {term.weight: arrays[term.weight] for term in self.terms if term.weight is not None}
        out = self.allocate_output()
        self._run_workers(self.forward, [out.numpy()], arrays, save)
        return out

    def run_backward(
        self, tensors: Sequence[Tensor], needs_grad: Sequence[bool], out: Tensor | None, grad: Tensor
    ) -> list[Tensor | None]:
        originals = [tensor.numpy(force=True) for tensor in tensors]
        transposed = {i: np.ascontiguousarray(originals[i].T) for i in self.weights}
        arrays = [
            self.weights[i] if i in self.weights else np.ascontiguousarray(a) for i, a in enumerate(originals)
        ]
        # A tensor that is read only row by row gets all its gradient from the tiles, and needs no zeros.
        rowwise_tensors = {term.x for term in self.terms if term.weight is None}
        rowwise_tensors -= {term.x for term in self.terms if term.matrix is not None} | self.weights.keys()
        grads = [
            (t.new_empty if i in rowwise_tensors else t.new_zeros)(t.shape) if needs_grad[i] else None
            for i, t in enumerate(tensors)
        ]
        private_gradients = [
            pair
            for i, tensor_grad in enumerate(grads)
            if tensor_grad is not None
            for pair in self._assign_gradient_rows(i, tensor_grad)
        ]
        for worker in self.workers:
            worker.transposed = transposed
            worker.uninitialized = {(i, tile.start) for i in rowwise_tensors for tile in worker.tiles}
        result = None if out is None else out.numpy(force=True)
        self._run_workers(
            self.backward, [result, np.ascontiguousarray(grad.numpy(force=True))], arrays, save=True
        )
        for part, copy in private_gradients:
            part += copy
        return grads

    def _run_workers(
        self, function: Callable[..., None], arguments: list, arrays: list[np.ndarray], save: bool
    ) -> None:
        for worker in self.workers:
            worker.arrays = arrays
            worker.saves_values = save
        run_in_parallel(lambda worker: function(worker, *arguments), self.workers)
        for worker in self.workers:
            worker.arrays, worker.transposed, worker.grads = [], {}, {}

    def _assign_gradient_rows(self, tensor: int, grad: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Assign each worker the rows of `grad` that it accumulates into.

        A worker whose rows overlap an earlier worker's gets a private buffer, to avoid a data race. Yields
        pairs of the destination rows and such a buffer.
        """
        terms = [term for term in self.terms if term.weight is None and term.x == tensor]
        assigned_stop = 0
        for worker in self.workers:
            start, stop, part = 0, len(grad), grad
            if terms and len(self.workers) > 1:
                projected = [
                    worker.rows if t.matrix is None else t.matrix.get_column_range(worker.rows) for t in terms
                ]
                start = min(rows.start for rows in projected)
                stop = max(rows.stop for rows in projected)
                part = grad[start:stop]
            if start < assigned_stop:
                private_gradient = torch.zeros_like(part)
                yield part, private_gradient
                part = private_gradient
            else:
                assigned_stop = stop
            worker.grads[tensor] = part.numpy(), start

    def _index_tensors(self, expression: LinearExpression, ids: list[int]) -> _IndexedExpression:
        """Replace tensors by their indices, validate shapes for the unchecked kernels, and update `cost`."""
        width = expression.shape[1]
        terms = []
        for x, matrix, weight in expression.terms:
            if weight is not None:
                operand = self._index_tensors(
                    x if isinstance(x, LinearExpression) else LinearExpression([MatmulTerm(x, matrix)]), ids
                )
                terms.append(_IndexedTerm(operand, None, ids.index(id(weight))))
                self.cost += self.num_rows * operand.width * width
                continue
            rows, num_cols = (self.num_rows,) * 2 if matrix is None else (len(matrix), matrix.num_cols)
            if rows != self.num_rows or x.shape != (num_cols, width):
                raise ValueError(f"a tensor of shape {tuple(x.shape)} does not match this batch and network")
            terms.append(_IndexedTerm(ids.index(id(x)), matrix, None))
            self.cost += 0 if matrix is None else _ENTRY_COST * len(matrix.col) * width
        self.terms += terms
        bias = None if expression.bias is None else ids.index(id(expression.bias))
        has_product = any(term.weight is not None for term in terms)
        is_tensor = len(terms) == 1 and bias is None and not has_product and terms[0].matrix is None
        return _IndexedExpression(terms, bias, width, has_product, is_tensor)


class _TiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: TiledOperation, save: bool, *tensors: Tensor) -> Tensor:
        out = operation.run_forward(tensors, save)
        ctx.operation = operation
        ctx.save_for_backward(out if operation.reads_output else None, *tensors)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, *tensors = ctx.saved_tensors
        return None, None, *ctx.operation.run_backward(tensors, ctx.needs_input_grad[2:], out, grad)


def evaluate_expression(expression: LinearExpression) -> Tensor:
    """Return the differentiable value of `expression`."""
    return TiledOperation()(expression)


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight + bias`. From fp32 on a CPU the result is fp32, also where autocast rounds the factors."""
    return evaluate_expression(LinearExpression([MatmulTerm(x, None, weight)], bias))
