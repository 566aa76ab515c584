"""From workers that are up to a Plan: placing the ranks, the quick checks, and the choice of network."""

from collections.abc import Sequence
from dataclasses import replace

from hvdctr.cluster import network
from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.network import Interface, Network
from hvdctr.cluster.workers.options import in_copy
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch import checks, findings, mpi_tcp, placement, rdma
from hvdctr.launch.launchers import LAUNCHERS, mpirun_options
from hvdctr.launch.placement import Placement
from hvdctr.launch.plan import HostPlan, Plan, make_plan, plan_host
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.topology import JobHost, Topology
from hvdctr.launch.workers import Worker
from hvdctr.remote.checks.driver import will_use_gpus
from hvdctr.remote.common.network import free_port
from hvdctr.remote.launchers import choice, frameworks


def for_workers(job: JobSpec, workers: Sequence[Worker]) -> Plan:
    """Check the workers, choose their network, and make the plan. What the checks refuse is raised."""
    job = with_launcher(job, workers)
    job = replace(job, mpirun_options=mpirun_options.for_version(job.mpirun_options, workers[0].facts.open_mpi))
    slots = slots_of(job, workers)
    placements, idle = _place(job, slots)
    if job.elastic:
        placement.place(slots, job.elastic.least, flag="--min-np")
    used = workers[: len(placements)]
    workdirs = _workdirs(job, used)
    context = checks.CheckContext.of(job, used, placements)
    findings.enforce(checks.judge(context))
    chosen, uses_rdma = choose_network(job, used), rdma.uses_rdma(job, used)
    if by_ucx := mpi_tcp.needs_ucx(job, used, chosen):
        report.note("an interface has several addresses, which Open MPI's own TCP transport mixes up, so it uses UCX's")
    ports = job.network.port_range if context.needs.open_mpi and not chosen.is_loopback else None
    interfaces = {each.name for worker in used for each in worker.member.interfaces}
    rows = zip(used, placements, workdirs, chosen.interfaces, strict=True)
    hosts = [_job_host(job, uses_rdma, *row, by_ucx) for row in rows]
    topology = Topology(
        hosts=_with_ports(job, hosts, used, None if context.needs.open_mpi else job.network.port_range),
        ranks=_rank_count(job, placements),
        subnet=str(chosen),
        control_port=str(network.common_port([worker.connection for worker in used], ports)) if ports else "",
        rdma=uses_rdma,
        on_gpus="gpus" not in job.skipped_checks and all(map(will_use_gpus, context.checked())),
        tcp_by_ucx=by_ucx,
        open_mpi=used[0].facts.open_mpi,
        excluding=frozenset(layer for worker in used for layer in worker.facts.excluding),
        other_interfaces=tuple(sorted(interfaces - {each.name for each in chosen.interfaces})),
        idle=idle,
        uses=frozenset(context.working[0].facts.uses),
    )
    return make_plan(job, topology)


def with_launcher(job: JobSpec, workers: Sequence[Worker]) -> JobSpec:
    """The job with the launcher that suits its workers, unless the user has named one."""
    if not job.chooses_launcher:
        return job
    job = replace(job, launcher=choice.choose([each.facts for each in workers]), chooses_launcher=False)
    if job.launcher != choice.MPIRUN and (job.bind_to != JobSpec.bind_to or job.mpirun_options):
        report.warn(f"the launcher {job.launcher} does not bind ranks, and has none of mpirun's other options")
    return job


def _with_ports(
    job: JobSpec, hosts: Sequence[JobHost], workers: Sequence[Worker], within: tuple[int, int] | None
) -> tuple[JobHost, ...]:
    """Reserve the ports on which the ranks meet."""
    working = [at for at, host in enumerate(hosts) if host.placement.ranks]

    def reserve(at: int) -> JobHost:
        host, call = hosts[at], workers[at].connection.call
        count = frameworks.ports_needed(job.launcher, at == working[0], len(host.placement.ranks))
        return replace(host, ports=tuple(str(call(free_port, within or frameworks.PORTS)) for _ in range(count)))

    return tuple(on_each(range(len(hosts)), reserve))


def for_dry_run(job: JobSpec) -> Plan:
    """The same plan without a look at any host, and so with marks for what only a host could tell."""
    slots = placement.slots_of(job, job.hosts)
    placements, idle = _place(job, slots) if slots else ([Placement("<host>", 0, ())], ())
    hosts = tuple(JobHost(each, job.workdir or job.folder or "/") for each in placements)
    return make_plan(job, Topology(hosts, job.ranks or _rank_count(job, placements), idle=idle))


def for_newcomer(plan: Plan, primary: Worker, worker: Worker) -> HostPlan:
    """Check a host that joins a running elastic job, and plan its part."""
    job, topology = plan.job, plan.topology
    context = checks.CheckContext(
        job, [primary, worker], {primary.label: topology.slots[0], worker.label: worker.slots}
    )
    findings.enforce([each for each in checks.judge(context) if worker.label in each.hosts])
    interface = network.place_in(topology.subnet, worker.member)
    slots, workdir = Placement(worker.label, worker.slots, ()), _workdirs(job, [worker])[0]
    return plan_host(job, topology, _job_host(job, bool(topology.rdma), worker, slots, workdir, interface))


def slots_of(job: JobSpec, workers: Sequence[Worker]) -> list[tuple[str, int]]:
    return placement.slots_of(job, [each.host for each in workers], [len(each.facts.gpus) for each in workers])


def choose_network(job: JobSpec, workers: Sequence[Worker]) -> Network:
    members, connections = [worker.member for worker in workers], [worker.connection for worker in workers]
    logins = [worker.port for worker in workers] if LAUNCHERS[job.launcher].needs(job).ssh else []
    return network.choose(members, connections, job.network, logins)


def _place(job: JobSpec, slots: Sequence[tuple[str, int]]) -> tuple[list[Placement], tuple[Placement, ...]]:
    """The hosts that take part; and those that are left idle, which are always the last."""
    placements = placement.for_job(job, slots)
    used = len(placements) - (0 if job.elastic else len(placement.idle(placements, job.map_by)))
    return placements[:used], tuple(placements[used:])


def _rank_count(job: JobSpec, placements: Sequence[Placement]) -> int:
    ranks = sum(len(each.ranks) for each in placements)
    return min(ranks, job.elastic.most or ranks) if job.elastic else ranks


def _job_host(
    job: JobSpec,
    uses_rdma: bool,
    worker: Worker,
    placed: Placement,
    workdir: str,
    interface: Interface,
    by_ucx: bool = False,
) -> JobHost:
    defaults = rdma.defaults(job, worker, interface.name, uses_rdma)
    defaults |= mpi_tcp.ucx_variables(job, interface.device) if by_ucx else {}
    if job.verbose:
        report.note(f"{worker.label}: {interface.address} on {interface.name}, in {workdir}")
    return JobHost(
        placed,
        workdir,
        str(interface.address.ip),
        interface.name,
        defaults,
        has_nccl_interface=bool(worker.facts.variables.get("NCCL_SOCKET_IFNAME")),
        has_other_address=next(each for each in worker.member.interfaces if each.name == interface.name) != interface,
        gpus=tuple(each.uuid or each.number for each in worker.facts.gpus),
        hides_memory=worker.facts.hides_memory,
        copy=worker.copy,
    )


def _workdirs(job: JobSpec, used: Sequence[Worker]) -> list[str]:
    wanted = job.workdir or job.folder
    blind = [worker for worker in used if not worker.facts.has_workdir]
    if blind and job.workdir:
        fix = f"start the worker with --mount {job.workdir}, or change --workdir"
        raise HvdctrError(f"the worker has no folder {job.workdir}", fix, ", ".join(worker.label for worker in blind))
    others = (worker.facts.start_folder for worker in blind if wanted and worker.facts.start_folder != wanted)
    for folder in dict.fromkeys(others):
        hosts = ", ".join(worker.label for worker in blind if worker.facts.start_folder == folder)
        report.note(f"{hosts}: the worker does not see {wanted}, so its ranks run in {folder}")
    return [
        in_copy(wanted, job.folder, each.copy) if wanted and each.facts.has_workdir else each.facts.start_folder
        for each in used
    ]
