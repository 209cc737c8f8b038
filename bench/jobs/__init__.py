"""Every job, by name."""

from . import graphs, hosts, one_to_n, ranking, relational, training

JOBS = {job.name: job for module in (one_to_n, ranking, graphs, relational, training, hosts) for job in module.JOBS}
