"""The workloads, baseline libraries and runner that `jitgemm bench`, the benchmarks and the notebooks share."""
