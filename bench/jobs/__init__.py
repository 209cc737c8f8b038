"""Every job, by name."""

from . import graphs, hosts, one_to_n, ranking, training

JOBS = {job.name: job for module in (one_to_n, ranking, graphs, hosts, training) for job in module.JOBS}
