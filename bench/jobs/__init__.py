"""Every job, by name."""

from . import graphs, hosts, one_to_n, ranking, relational

JOBS = {job.name: job for module in (one_to_n, ranking, graphs, relational, hosts) for job in module.JOBS}
