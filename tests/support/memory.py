"""Wires the real roles together in one process, with no sockets. Quick enough for thousands of requests."""

import asyncio
import contextlib
import functools
import time
from collections import defaultdict

from parties import founding
from parties.files import read_definition, read_document
from parties.key_shares import read_share, write_share
from parties.site.access import MAIN
from parties.site.custody.approvals import request_key
from parties.site.data.intake import load_rows
from parties.site.data.life_tables import load_life_table
from parties.site.history.store import StoredHistory
from protocols.consortium.codebook import Codebook
from protocols.consortium.identity import Identity
from protocols.consortium.messages import Ending, Order, Reply, Terms, Upload
from protocols.consortium.policy import Policy, site_policy, strictest
from protocols.mpc.engine import Engine
from protocols.mpc.shared import Shared
from protocols.mpc.weights import lagrange
from protocols.runtime.analyst import AnalystJob
from protocols.runtime.ballots import Ballots
from protocols.runtime.conduct import conduct
from protocols.runtime.site_job import SiteJob
from protocols.sharing import shamir
from protocols.sharing.field import as_integers
from smpc.demo_data import LIFE_TABLE


class Wire:
    """One party's end of a job's network. `post` is shared by all ends."""

    def __init__(self, position, post):
        self.position, self.post, self.openings = position, post, []

    def send(self, to, step, payload):
        self.post[self.position, to, step].put_nowait(payload)

    async def receive(self, senders, step):
        return [await self.post[sender, self.position, step].get() for sender in senders]

    def opened(self, label, values):
        self.openings.append((label, as_integers(values)))


def compute(function, *arrays, parties=3, threshold=1, wire=Wire):
    """Runs `await function(engine, *shared)` at each party, on (field, integers) pairs. Returns the first's result."""
    return compute_at_each(function, *arrays, parties=parties, threshold=threshold, wire=wire)[0]


def compute_at_each(function, *arrays, parties=3, threshold=1, wire=Wire):
    async def everyone():
        post = defaultdict(asyncio.Queue)
        names = [f"party-{position + 1}" for position in range(parties)]
        shares = [shamir.split(field, field.array(values), threshold, parties) for field, values in arrays]

        async def run(position):
            engine = Engine(position, names, threshold, wire(position, post), lagrange)
            engine.greet()
            await engine.ready()
            own = [Shared(field, each[position]) for (field, _), each in zip(arrays, shares, strict=True)]
            return await function(engine, *own)

        return await asyncio.gather(*map(run, range(parties)))

    return asyncio.run(everyone())


class JobWire(Wire):
    def __init__(self, position, post, consortium, terms):
        super().__init__(position, post)
        self.consortium, self.terms, self.name = consortium, terms, terms.committee[position]
        self.cache = consortium.caches[self.name]

    def tell_sites(self, vote):
        for name in self.terms.sites:
            for party, answer in self.consortium.sites[name].hear(self.name, vote).items():
                for recipient in self.terms.committee if isinstance(answer, Upload) else [party]:
                    self.post[name, recipient, answer.round].put_nowait(answer)

    async def answers(self, round):
        return [await self.post[site, self.name, round].get() for site in self.terms.sites]

    uploads = answers

    def progress(self, text):
        pass

    def decrypting(self, done, total):
        pass

    def leave_history(self):
        pass

    def turn(self):
        return contextlib.nullcontext()


class MemorySite:
    def __init__(self, name, definition, policy, files, state, uploader=None):
        self.uploader = uploader
        self.name, self.definition, self.policy = name, definition, policy
        self.datasets = {dataset: load_rows(file, definition.codebook) for dataset, file in files.items()}
        self.stored = StoredHistory(state, definition.codebook, self.datasets)
        self.ledgers = self.stored.ledgers
        self.rows, self.history = self.datasets[MAIN], self.ledgers[MAIN]
        self.approved, self.life_table = set(), None
        self.lists = {}
        """What jobs have left for the custodian."""
        self.ballots, self.job, self.outcomes = Ballots(definition.manifest), None, []

    def open(self, dataset):
        return (
            (self.datasets[dataset], self.ledgers[dataset])
            if dataset in self.ledgers.keys() - {MAIN}
            else (self.rows, self.history)
        )

    def hear(self, party, vote):
        carried, digest = self.ballots.count(party, vote) or (None, None)
        if isinstance(carried, Ending):
            self.history.unlock(carried.job)
            self.outcomes.append(carried.outcome)
        elif carried:
            if carried.round == 0:
                self.job = SiteJob(
                    self.name, self.definition, self.policy, self.open, carried.terms, time.time(), self.uploader
                )
                self.job.life_table = self.life_table
            if request_key(self.job.order.analyst, self.job.order.request) in self.approved:
                self.job.approval = lambda: True
            answers = self.job.follow(carried, digest)
            if self.job.kept_list is not None:
                self.lists[carried.job] = self.job.kept_list
            return answers
        return {}


def _hand_out(shares, folder, proposal):
    key = shares[0].key.model_copy(update={"holders": proposal.manifest.holders})
    for name, share in zip(proposal.manifest.party_names, shares, strict=True):
        write_share(folder / name, share.model_copy(update={"key": key}))
    return key


class MemoryConsortium:
    """After `run`, `openings` lists every (label, values) that the first party saw."""

    def __init__(self, study, policy=None, site_policies=None, parties=3, key_shares=None, datasets=None):
        """With `key_shares`, from `tests.support.paillier`, the scheme is Paillier. `datasets` names more studies."""
        self.datasets = datasets or {}
        self.files = {file.stem: file for file in study.files}
        self.folder = study.codebook.with_name(f"consortium-{time.monotonic_ns()}")
        self.folder.mkdir()
        own = {name: Policy(**(policy or {}) | (site_policies or {}).get(name, {})) for name in self.files}
        founding.found_locally(
            self.folder,
            codebook=read_document(Codebook, study.codebook, "codebook"),
            policy=Policy(**policy or {}),
            scheme="paillier" if key_shares else "shamir",
            make_key=functools.partial(_hand_out, key_shares),
            threshold=(parties - 1) // 2,
            parties={f"party-{number}": "127.0.0.1:1" for number in range(1, parties + 1)},
            sites=self.files,
            analysts=["analyst"],
            site_policies={},
        )
        self.definition = read_definition(self.folder / founding.MANIFEST_NAME)
        self.identities = {
            name: read_document(Identity, founding.key_path(self.folder, name), "key")
            for name in (*self.definition.manifest.party_names, *self.files, "analyst")
        }
        self.policies = {name: site_policy(self.definition.manifest.policy, own[name]) for name in self.files}
        self.aggregators, self.uploaders, manifest = {}, {}, self.definition.manifest
        if key_shares:
            from protocols.paillier.uploads import Aggregator, Uploader

            self.uploaders = {name: Uploader(self.identities[name], manifest) for name in self.files}
            self.aggregators = {
                name: Aggregator(self.identities[name], manifest, read_share(self.folder / name, manifest, name))
                for name in manifest.party_names
            }
        self.sites, self.offline, self.caches = {}, set(), defaultdict(dict)
        self.restart(*self.files)

    def restart(self, *names):
        for name in names:
            state = self.folder / name / "state"
            named = {
                dataset: file for dataset, study in self.datasets.items() for file in study.files if file.stem == name
            }
            self.sites[name] = MemorySite(
                name,
                self.definition,
                self.policies[name],
                {MAIN: self.files[name]} | named,
                state,
                self.uploaders.get(name),
            )
            if (table := self.folder.with_name(LIFE_TABLE)).exists():
                self.use_life_table(table, name)

    def use_life_table(self, path, *names):
        """At these sites, or all, until they restart."""
        for site in (self.sites[name] for name in names or self.sites):
            site.life_table = load_life_table(path, self.folder, self.definition.codebook, site.datasets.values())

    def terms(self, analyst_job):
        sites = tuple(name for name in self.sites if name not in self.offline)
        policy = strictest(self.policies[name] for name in sites)
        return Terms(
            order=analyst_job.order(time.time()),
            committee=self.definition.manifest.party_names,
            sites=sites,
            policy=policy,
            consenting=tuple(name for name, own in self.policies.items() if own.allow_site_comparison),
        )

    def analyst_job(self, request):
        return AnalystJob(self.identities["analyst"], self.definition, request, 60)

    def approve(self, requests, sites=None):
        """For exact answers, until the site restarts. By default all sites approve."""
        for name in sites or self.sites:
            self.sites[name].approved |= {
                request_key("analyst", self.analyst_job(each).request_text) for each in requests
            }

    def run(self, analysis, **fields):
        analyst_job, reply = self.ask({"analysis": analysis, **fields})
        return analyst_job.finish(reply)

    def ask(self, request):
        analyst_job = self.analyst_job(request)
        terms = self.terms(analyst_job)
        order = Order.decode(terms.order.content)
        post = defaultdict(asyncio.Queue)
        wires = [JobWire(position, post, self, terms) for position in range(len(terms.committee))]
        self.openings = wires[0].openings

        async def everyone():
            runs = [
                conduct(
                    self.identities[wire.name],
                    self.definition,
                    order,
                    terms,
                    self.definition.plan(order),
                    wire,
                    self.aggregators.get(wire.name),
                )
                for wire in wires
            ]
            return await asyncio.gather(*runs)

        return analyst_job, Reply(terms=terms, deliveries=tuple(asyncio.run(everyone())))
