"""The commands `tilelang` and `tilelang-compile`. Each imports what it needs, so that `--help` is quick."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from tilelang_core.errors import ArgumentError, CompilerBug, TileLangError
from tilelang_core.plugin import backends, targets
from tilelang_core.tools import settings

if TYPE_CHECKING:
    from tilelang_core.runtime.kernel import JITKernel

_BUNDLE_SUFFIX = ".tilelang"
_OWN_OPTIONS = ("target", "kernel", "arg", "pass-config", "flag", "output", "html", "block", "size", "help")
_Command = TypeVar("_Command", bound=Callable[..., None])

File = Annotated[
    Path, typer.Argument(metavar="FILE.py", help="A Python file. It is imported.", exists=True, dir_okay=False)
]
TargetName = Annotated[
    str | None, typer.Option("--target", "-t", metavar="TARGET", help="By default, the one that the file names.")
]
KernelName = Annotated[
    str | None, typer.Option("--kernel", "-k", metavar="NAME", help="Its name in the file, if there are several.")
]
Arguments = Annotated[list[str] | None, typer.Option("--arg", metavar="NAME=VALUE", help="An argument of the kernel.")]
PassConfigs = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="An entry of pass_configs.")]
Flags = Annotated[
    list[str] | None, typer.Option(metavar="FLAG", help="For the vendor's compiler, as in --flag=-DFAST.")
]


def _say(*parts: str | tuple[str, str], stderr: bool = False) -> None:
    """Users' names are never read as markup, and a command is never wrapped, so that it can be pasted."""
    console, text = Console(stderr=stderr, soft_wrap=True, highlight=False), Text.assemble(*parts)
    if not console.encoding.startswith("utf"):
        text.plain = text.plain.replace("×", "x")
    text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
    console.print(text)


def compile_file(
    file: File,
    target: TargetName = None,
    kernel: KernelName = None,
    arg: Arguments = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.", file_okay=False)] = Path(),
    pass_config: PassConfigs = None,
    flag: Flags = None,
    **plugin_options: str | None,
) -> None:
    """Write a kernel's source, machine code and bundle. It needs no device."""
    from tilelang_core.runtime.files import write_whole
    from tilelang_core.tools.explain import summary

    with _reported(), _forced(target):
        name, compiled = _compiled(file, kernel, arg or (), pass_config or (), flag or (), plugin_options)
        if not compiled.binary:
            fix = "name a backend or an architecture with --target; `tilelang targets` lists them"
            raise ArgumentError(f"{compiled.target} is an interpreter, so there is no machine code to write", fix=fix)
        backend = targets.plugin_of(compiled.target).backend
        suffixes = (backend.source_suffix, backend.binary_suffix, _BUNDLE_SUFFIX)
        source, binary, bundle = (output / f"{name}.{compiled.target}{suffix}" for suffix in suffixes)
        output.mkdir(parents=True, exist_ok=True)
        compiled.export(bundle)
        write_whole(source, compiled.get_kernel_source().encode())
        write_whole(binary, compiled.binary)
        _say((f"{name} for {compiled.target}\n", "bold"))
        _say(summary(compiled.prim_func, compiled.target, compiled._options, compiled.resources))
        _say(f"\nWrote {source}\n      {binary}\n      {bundle}")


def explain_file(
    file: File,
    target: TargetName = None,
    kernel: KernelName = None,
    arg: Arguments = None,
    html: Annotated[
        Path | None, typer.Option(metavar="PAGE.html", dir_okay=False, help="Also write a page with pictures and IR.")
    ] = None,
    pass_config: PassConfigs = None,
    flag: Flags = None,
    **plugin_options: str | None,
) -> None:
    """Show what became of each line of a kernel, and what it takes of the chip."""
    from tilelang_core.runtime.files import write_whole

    with _reported(), _forced(target):
        if html and html.suffix.lower() not in (".html", ".htm"):
            raise ArgumentError(f"--html would write a web page to {html}", fix="give a name that ends in .html")
        explanation = _compiled(file, kernel, arg or (), pass_config or (), flag or (), plugin_options)[1].explain()
        _say(explanation)
        if html:
            html.parent.mkdir(parents=True, exist_ok=True)
            write_whole(html, explanation.html().encode(errors="replace"))
            _say(f"\nWrote {html}")


def time_file(
    file: File,
    target: TargetName = None,
    kernel: KernelName = None,
    arg: Arguments = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="TRACE.json", dir_okay=False, help="The file to write.")
    ] = None,
    block: Annotated[int, typer.Option(min=0, help="The first of the two blocks to record.")] = 0,
    size: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A dynamic size, or a run-time scalar.")
    ] = None,
    pass_config: PassConfigs = None,
    flag: Flags = None,
    **plugin_options: str | None,
) -> None:
    """Run a kernel on made-up inputs, and write a timeline of its warps for Perfetto."""
    from tilelang_core.tools.kernel_file import assignments

    with _reported(), _forced(target):
        if output and output.suffix.lower() != ".json":
            raise ArgumentError(f"--output would write a trace to {output}", fix="give a name that ends in .json")
        name, compiled = _compiled(file, kernel, arg or (), pass_config or (), flag or (), plugin_options)
        inputs = compiled.get_profiler()._get_inputs(dynamic_symbolic_constraints=assignments(size or (), "--size"))
        # The first run on a device also loads the code.
        for _ in range(1 if compiled.target.simulated else 2):
            timeline = compiled.timeline(*inputs, blocks=range(block, block + 2))
        output = output or Path(f"{name}.timeline.json")
        timeline.save(output)
        _say(f"{timeline}\n\nWrote {output}. Open it in Perfetto.")


def list_targets() -> None:
    """List plugins, architectures, devices and toolchains, and how to get what is missing."""
    from tilelang_core.tools.installation import clash
    from tilelang_core.tools.survey import survey

    if problem := clash():
        _say(("Warning: ", "bold red"), f"{problem}\n")
    for names, facts in survey():
        _say((names, "bold"))
        for fact in facts:
            _say(f"  {fact.subject:<15}", (fact.text.replace("\n", " "), "" if fact.is_fine else "yellow"))
            if fact.fix:
                _say(f"  {'':<15}Fix: {fact.fix}")
    variables = (targets.FORCE_VARIABLE, targets.DEFAULT_VARIABLE, targets.ARCH_VARIABLE)
    chosen_by = ", ".join(f"{name}={os.environ[name]}" for name in variables if os.environ.get(name))
    with _reported():
        _say(f"\nA kernel that names no target gets {targets.resolve()}{chosen_by and f' ({chosen_by})'}.")


def show_cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every compiled kernel.")] = False,
    clear_tuning: Annotated[bool, typer.Option("--clear-tuning", help="Remove every tuning result.")] = False,
) -> None:
    """Show or clear the compiled kernels and tuning results on disk."""
    from tilelang_core.runtime import cache
    from tilelang_core.runtime.tuning import store

    with _reported():
        kernels, searches = _tally(cache.stored_files(), cache.directory()), _tally(store.files(), store.directory())
        if clear:
            cache.clear_cache()
            _say(f"Removed the compiled kernels: {kernels}")
        if clear_tuning:
            for file in store.files():
                file.unlink(missing_ok=True)
            _say(f"Removed the tuning results: {searches}")
        if not (clear or clear_tuning):
            _say(f"compiled kernels  {kernels}\ntheir limit       {cache.limit_bytes() / 2**20:g} MiB")
            _say(f"tuning results    {searches}")
            if not cache.is_cache_enabled():
                _say("TILELANG_DISABLE_CACHE is set, so the cache is neither read nor written.")


def _tally(files: Sequence[os.PathLike[str]], folder: Path) -> str:
    sizes = []
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # Another process may evict it.
            sizes.append(os.stat(file).st_size)
    return f"{len(sizes)} file{'s' * (len(sizes) != 1)}, {decimal(sum(sizes))}, in {folder}"


def new_plugin(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What users will write for target=.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The parent folder.", file_okay=False)] = Path(),
) -> None:
    """Write a working plugin for an imaginary chip, to be turned into yours."""
    import shlex

    from tilelang_core.tools.scaffold import kind_for, write_plugin

    with _reported():
        kind = kind_for(name)
        folder = write_plugin(kind, output)
        install = f"pip install -e {shlex.quote(os.path.join(os.curdir, folder))}"
        _say(f"Wrote {folder}. Next:\n  {install}\n  tile-conformance --target sim:{kind}")


def _compiled(
    file: Path,
    name: str | None,
    arguments: Sequence[str],
    pass_configs: Sequence[str],
    flags: Sequence[str],
    plugin_options: Mapping[str, str | None],
) -> "tuple[str, JITKernel]":
    from tilelang_core.runtime.kernel import JITKernel
    from tilelang_core.tools.kernel_file import assignments, load

    configs = assignments(pass_configs, "--pass-config")
    name, (program, target, options) = load(file, name, assignments(arguments, "--arg"))
    chosen = {_option_name(key): text for key, text in plugin_options.items() if text is not None}
    configs |= settings.pass_configs_for(target, chosen)
    return name, JITKernel._of(program, target, settings.overlaid(options, target, configs, flags))


@contextlib.contextmanager
def _forced(target: str | None) -> Iterator[None]:
    """Through the environment, so that a file which asks what it is compiled for gets the same answer."""
    before = os.environ.get(targets.FORCE_VARIABLE)
    if target is not None:
        targets.parse(target)
        os.environ[targets.FORCE_VARIABLE] = target
    try:
        yield
    finally:
        os.environ.pop(targets.FORCE_VARIABLE, None)
        if before is not None:
            os.environ[targets.FORCE_VARIABLE] = before


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    """What the user can mend is a message. Our own bugs keep their traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say(("Warning: ", "yellow"), str(message), stderr=True)
        try:
            yield
        except (CompilerBug, BrokenPipeError):
            raise
        except (TileLangError, OSError) as error:
            _say(("Error: ", "bold red"), str(error), stderr=True)
            raise typer.Exit(1) from None


def _parameter_name(option: str) -> str:
    return "plugin_" + option.replace("-", "_")


def _option_name(parameter: str) -> str:
    return parameter.removeprefix("plugin_").replace("_", "-")


def _with_plugin_options(command: _Command) -> _Command:
    """Typer reads a signature, so this spells out `**plugin_options`. The target's plugin checks the values."""
    parameters = {
        name: each for name, each in inspect.signature(command).parameters.items() if each.kind != each.VAR_KEYWORD
    }
    for backend in backends():
        for option in backend.command_options:
            if option.name not in _OWN_OPTIONS:
                name, choices = _parameter_name(option.name), "|".join(settings.spellings(option))
                panel = f"Options of {backend.kind}"
                declared = typer.Option(f"--{option.name}", metavar=choices, help=option.help, rich_help_panel=panel)
                annotation: Any = Annotated[str | None, declared]
                parameters[name] = inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
                )
    command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    return command


def _print_version(wanted: bool) -> None:
    if wanted:
        _say(f"tilelang-core {metadata.version('tilelang-core')}")
        raise typer.Exit


def _top(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show it and exit.")] = False,
) -> None:
    """Compile and inspect TileLang kernels."""


def _application() -> typer.Typer:
    return typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _tilelang() -> typer.Typer:
    application = _application()
    application.callback()(_top)
    application.command("compile")(_with_plugin_options(compile_file))
    application.command("explain")(_with_plugin_options(explain_file))
    application.command("timeline")(_with_plugin_options(time_file))
    application.command("targets")(list_targets)
    application.command("cache")(show_cache)
    application.command("new-plugin")(new_plugin)
    return application


def main(arguments: Sequence[str] | None = None) -> None:
    _tilelang()(arguments, prog_name="tilelang")


def compile_main(arguments: Sequence[str] | None = None) -> None:
    application = _application()
    application.command(no_args_is_help=True)(_with_plugin_options(compile_file))
    application(arguments, prog_name="tilelang-compile")
