"""Makes every small change to an indexer's own source, and judges the patched mutant against the unpatched one."""

import ast
import collections
import copy
import inspect
import sys
import textwrap
import warnings

import pytest
import torch
from small_models import build, left_padding, prompts

from dsa_indexer.integrations.transformers import patch, unpatch
from dsa_indexer.integrations.transformers.indexers import find_indexers

REFUSED = "unpatch this model"
HELPERS = ["select_indexer_tokens", "select_compression_indices", "select_topk_indices"]  # from 5.26 on
WRAPPERS = [  # of each expression
    "-({})",
    "~({})",
    "({}) + 1",
    "({}) * 2.0",
    "({}) * 2**30 if ({}).shape else None",  # of tensors alone, or it would make sizes that fill the memory
    "({}) * ramp(({}).shape[-1])",
    "({}).flip(-1)",
    "({}).flip(1)",
    "({})[..., :3]",
    "({})[:1]",
    "({}).half()",
]
INSERTIONS = [  # after each statement, for each variable
    "{0}.copy_({0}.flip(1))",
    "{0}.data.neg_()",
    "torch._foreach_neg_([{0}[:1]])",
    "alias = {0}; alias *= 2",
]


def ramp(size):
    return torch.linspace(-1, 2, size)


def parse(function):
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    definition.decorator_list = []
    return definition


def install(monkeypatch, owner, definition):
    """Put a function's changed definition in the place of the one that the class or module has."""
    module = sys.modules[owner.__module__] if isinstance(owner, type) else owner
    monkeypatch.setattr(module, "ramp", ramp, raising=False)
    made = {}
    exec(definition, vars(module), made)
    ((name, function),) = made.items()
    monkeypatch.setattr(owner, name, function)


def mutants_of(function):
    """Yield the sources of a function with one change each, from the statement where it scores on."""
    lines = ast.unparse(parse(inspect.unwrap(function))).splitlines()
    source = "\n".join(lines)
    first = next((i for i, line in enumerate(lines, 1) if "torch.matmul(q" in line or "self.scorer(" in line), 2)
    nodes = list(ast.walk(ast.parse(source)))
    not_values = {node.func for node in nodes if isinstance(node, ast.Call)}
    not_values |= {node.value for node in nodes if isinstance(node, ast.Expr)}  # the docstring
    names = {node.id for node in nodes if isinstance(node, ast.Name) and node.lineno >= first}
    for node in nodes:
        if getattr(node, "lineno", 0) < first:
            continue
        line = lines[node.lineno - 1]
        changed = []
        if isinstance(node, ast.Assign):
            indent = " " * node.col_offset
            changed = [f"{line}\n{indent}{each.format(name)}" for each in INSERTIONS for name in sorted(names)]
        elif isinstance(node, ast.expr) and node not in not_values and not isinstance(node, ast.Slice | ast.Tuple):
            before, text, after = line[: node.col_offset], ast.unparse(node), line[node.end_col_offset :]
            if not isinstance(getattr(node, "ctx", None), ast.Store) and text not in ("self", "torch", "F", "kwargs"):
                changed = [f"{before}({each.format(text, text)}){after}" for each in WRAPPERS]
        for new_line in changed:
            yield new_line, "\n".join([*lines[: node.lineno - 1], new_line, *lines[node.lineno :]])


def stable_topk(scores, k, dim=-1, topk=torch.Tensor.topk):
    """`Tensor.topk`, with ties going to the first key as they do when patched."""
    topk(scores, k, dim)  # for its errors
    return torch.return_types.topk(
        [each.narrow(dim, 0, k) for each in scores.sort(stable=True, dim=dim, descending=True)]
    )


def judge_mutants(family, dtype=torch.bfloat16, stride=1):
    """Assert that each mutant, once patched, is refused or selects as before. Return how many did which."""
    model = build(family, dtype=dtype)
    indexer = find_indexers(model)[0]
    inputs = []
    with indexer.register_forward_pre_hook(lambda _, *both: inputs.extend(both), with_kwargs=True), torch.no_grad():
        model(prompts(length=40, batch=2), attention_mask=left_padding([0, 5], 40), use_cache=False)

    def select():
        args, kwargs = copy.deepcopy(inputs)  # some mutants write to their arguments
        with torch.no_grad():
            return indexer(*args, **kwargs).sort().values

    module = sys.modules[type(indexer).__module__]
    sites = [(type(indexer), "forward"), *((module, name) for name in HELPERS if hasattr(module, name))]
    if hasattr(indexer, "scorer"):
        sites.append((type(indexer.scorer), "forward"))
    original = _with_stable_topk(select)
    verdicts = collections.Counter()
    for owner, name in sites:
        for change, source in list(mutants_of(getattr(owner, name)))[::stride]:
            with pytest.MonkeyPatch.context() as monkeypatch, warnings.catch_warnings(action="ignore"):
                install(monkeypatch, owner, source)
                verdicts[_judge(indexer, select, original, change)] += 1
    return verdicts


def _with_stable_topk(select):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch.Tensor, "topk", stable_topk)
        return select()


def _judge(indexer, select, original, change):
    try:
        expected = _with_stable_topk(select)
    except Exception:  # most changes make no sense to torch
        return "invalid"
    patch(indexer)
    try:
        actual = select()
    except RuntimeError as error:
        assert REFUSED in str(error), change
        return "refused"
    finally:
        unpatch(indexer)
    assert actual.dtype == expected.dtype and torch.equal(actual, expected), change
    return "unchanged" if torch.equal(expected, original) else "followed"
