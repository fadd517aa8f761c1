"""Hosts in network namespaces, each with a decoy interface and a name for 127.0.1.1."""

from bench.background import wait_for
from harness import Run
from jobs import BASE, FIRST, MODEL, SECOND, X, Y

STEADY = BASE | {"shares": "even", "timeout": 4, "wait_for_hosts": 30}


class Site:
    """The hosts alpha, beta and gamma. Each has an --out of its own, unless one is given."""

    def __init__(self, abreast, network):
        self.abreast = abreast
        abreast.variables["ABREAST_TOKEN"] = "known to all three"
        self.network = network
        self.alpha, self.beta, self.gamma = self.hosts = network.hosts
        self.outs = [abreast.path() for _ in self.hosts]
        self.run = Run(self.outs[0], "", "")
        self.options = {"coordinator": "alpha:2222", "hosts": 2}

    def publish_chief(self):
        for host in self.hosts[1:]:
            host.learn(self.alpha.address, "alpha")

    def start(self, rank, x=X, variables=None, model=MODEL, **options):
        own = {"host_rank": rank, "devices": [FIRST, SECOND][rank % 2], "out": self.outs[rank]}
        command = self.abreast.command("train", model, x=x, y=Y, **(own | self.options | options))
        return self.abreast.spawn([*self.hosts[rank].prefix, *command], variables)

    def start_and_hold(self, **options):
        """The hosts dawdle in step 30, the first time that they get there."""
        self.publish_chief()
        self.options |= STEADY | options
        self.abreast.arm(
            f"worker=0 at=compute after=38 do=sleep:2 once={(flag := self.abreast.path())}"
        )
        tasks = [self.start(rank) for rank in range(self.options["hosts"])]
        wait_for(flag.exists)
        return tasks


def finish(tasks, status=0):
    for task in tasks:
        task.finish(status)
