"""A local consortium whose links all pass through proxies, which delay them and count their bytes."""

import contextlib
from types import SimpleNamespace

import smpc
from benchmarks.catalogue import POLICY
from parties import founding
from parties.files import read_definition
from parties.site.daemon.process_limits import allow_many_files
from smpc._local import LocalConsortium
from smpc._local_founding import found
from smpc.demo_data import LIFE_TABLE
from tests.support.members import configure
from tests.support.proxy import Proxy

DELAY = 0.05
"""In seconds, one way: as between countries."""


@contextlib.contextmanager
def networked(study):
    """`sites` carries the links between sites and parties, and `others` those of the parties and the analyst."""
    allow_many_files()  # the proxies have two for each link
    table = study.codebook.with_name(LIFE_TABLE)
    folder = found(study.files, study.codebook, POLICY, life_table=table if table.exists() else None)
    manifest = read_definition(folder / founding.MANIFEST_NAME).manifest
    with Proxy() as sites, Proxy() as others:
        for names, proxy in ((manifest.site_names, sites), (manifest.party_names, others)):
            for name in names:
                configure(folder, name, f'proxy = "{proxy.url}"')
        with (
            LocalConsortium(folder, 600) as local,
            smpc.connect(local.manifest_path, local.identity_path, proxy=others.url) as analyst,
        ):
            yield SimpleNamespace(run=analyst.run, run_study=analyst.run_study, local=local, sites=sites, others=others)
