"""Turn the options of a command that makes a plan into a Request and Settings."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from msgspec import Struct

from gpurig.cli import output, plan_view
from gpurig.commands import project
from gpurig.core.build import BuildOptions
from gpurig.core.errors import InputError, NothingFitsError
from gpurig.core.machine import Device
from gpurig.core.request import Blas, Request, Route, Selection
from gpurig.core.sources import quote_login, redact, redact_argument
from gpurig.core.versions import canonical
from gpurig.host.portable import format_command
from gpurig.prepare.workspace import Settings
from gpurig.project.specs import limit_to_day, split_places, with_specs


class Arguments(Struct, frozen=True, kw_only=True):
    """The values of the shared options in cli/options.py, under click's names for them."""

    specs: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    python: str | None = None
    device: Device | None = None
    gpus: tuple[int, ...] = ()
    route: Route | None = None
    no_system: bool = False
    future_users: bool = False
    blas: Blas | None = None
    find_links: tuple[str, ...] = ()
    publishers: tuple[str, ...] = ()

    extras: tuple[str, ...] = ()
    all_extras: bool = False
    no_extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    all_groups: bool = False
    no_groups: tuple[str, ...] = ()
    no_default_groups: bool = False
    no_install_project: bool = False
    no_install_packages: tuple[str, ...] = ()
    as_of: datetime | None = None
    move_pins: bool = False

    locations: tuple[str, ...] = ()
    compiled: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    bazel_flags: tuple[str, ...] = ()
    system_compiler: bool = False
    jobs: int | None = None

    env: str | None = None
    machine_files: tuple[Path, ...] = ()
    root: Path | None = None
    mirrors: tuple[str, ...] = ()
    offline: bool = False
    refresh: bool = False
    timeout: float | None = None

    yes: bool = False
    allow_irreversible: bool = False
    as_json: bool = False
    verbose: bool = False

    @property
    def settings(self) -> Settings:
        return Settings(
            env=self.env,
            machine_files=self.machine_files,
            root=self.root,
            mirrors=self.mirrors,
            offline=self.offline,
            refresh=self.refresh,
            timeout=self.timeout,
            command=format_command(["gpurig", *map(redact_argument, sys.argv[1:])]),
            say=output.progress,
        )

    @property
    def narrows_choice(self) -> bool:
        packages = (self.specs, self.files, self._selection != Selection(), self.as_of, self.move_pins)
        return any((*packages, self.python, self.device, self.gpus, self.route, self.blas, self.refresh))

    def start_conversation(self) -> plan_view.Conversation:
        return plan_view.Conversation(
            yes=self.yes, allow_irreversible=self.allow_irreversible, as_json=self.as_json, verbose=self.verbose
        )

    def read_request(self) -> Request:
        """With a folder taken for a package, as `gpurig build` does."""
        return with_specs(self._read_options(), self.specs, self.files, offline=self.offline)

    def read_request_or_project(self) -> Request:
        """A folder stands for its project. If nothing at all is named, so does this folder."""
        return self._read_with_projects(wants_packages=not self.specs)

    def read_packages_or_project(self) -> Request:
        """For a command that needs packages: a driver or toolkit alone is added to the project's."""
        return self._read_with_projects(wants_packages=True)

    def _read_with_projects(self, *, wants_packages: bool) -> Request:
        places, specs, files = split_places(self.specs, self.files)
        request = with_specs(self._read_options(), specs, files, offline=self.offline)
        if wants_packages and not (places or request.specs or files):
            places = [os.curdir]
        if places:
            return project.add_projects(request, places, self._selection, self.settings)
        if self._selection != Selection():
            fix = "Name the project's folder too, as in `gpurig install .`."
            raise InputError("The options for extras, groups and what to leave out need a project.", fix)
        return request

    @property
    def _selection(self) -> Selection:
        return Selection(**{name: getattr(self, name) for name in Selection.__struct_fields__})

    def _read_options(self) -> Request:
        return Request(
            python=self.python,
            device=self.device,
            gpus=self.gpus,
            route=self.route,
            no_system=self.no_system,
            blas=self.blas,
            publishers=tuple(name.lower() for name in self.publishers),
            move_pins=self.move_pins,
            future_users=self.future_users,
            build=self._read_build_options(),
            find_links=tuple(map(_normalize_link, self.find_links)),
            pip=limit_to_day(self.as_of.date() if self.as_of else None),
        )

    def find_fleet_folder(self) -> Path | None:
        """The folder of machine files, if --machine names one."""
        folder = next((path for path in self.machine_files if path.is_dir()), None)
        if folder and (len(self.machine_files) > 1 or self.root):
            raise InputError(
                "A folder of machine files stands alone.", "Give no other --machine and no --root with it."
            )
        return folder

    def refuse_input_as_output(self, out: Path) -> None:
        """Even a file that gpurig wrote is not replaced by a run that reads it."""
        if os.path.realpath(out) in [os.path.realpath(path) for path in (*self.files, *map(str, self.machine_files))]:
            fix = "Name another file with --out."
            raise InputError(f"{out} is an input of this command, so it was not replaced.", fix)

    def _read_build_options(self) -> BuildOptions:
        for variable in self.variables:
            if not re.match(r"[A-Za-z_]\w*=", variable):
                raise InputError(f"--set {variable} is not a variable with a value.", "Write it as NAME=VALUE.")
        for text in (*self.variables, *self.bazel_flags):
            if redact(text) != text:
                fix = "Use ~/.netrc, ~/.bazelrc or --remote-cache."
                raise InputError(f"{redact(text)} holds a credential, and would be stored with the wheel.", fix)
        return BuildOptions(
            locations=self.locations,
            wanted=tuple(map(canonical, self.compiled)),
            parts=tuple(part.lower() for part in self.parts),
            variables=dict(variable.split("=", 1) for variable in self.variables),
            bazel_flags=self.bazel_flags,
            system_compiler=self.system_compiler,
            jobs=self.jobs,
        )


def _normalize_link(link: str) -> str:
    if "://" in link:
        return quote_login(link)
    return str(Path(link).absolute())


@contextmanager
def mentioning_project(request: Request) -> Iterator[None]:
    """An error ends the command before the plan can say which file was read, and what else could be."""
    try:
        yield
    except (InputError, NothingFitsError) as error:
        notes = [note for note in request.notes if note.cause in ("project-file", "old-project")]
        error.fix = " ".join(filter(None, (error.fix, *(text for note in notes for text in (note.summary, note.fix)))))
        raise
