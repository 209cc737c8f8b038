"""Every job, by name."""

from . import graphs, hosts, one_to_n, python_layer, ranking, relational, training

JOBS = {
    job.name: job
    for module in (one_to_n, ranking, graphs, relational, training, python_layer, hosts)
    for job in module.JOBS
}
