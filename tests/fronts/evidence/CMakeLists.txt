# The job's summary, the stats files, and `hushring report`.
add_pytest(evidence.report test_report.py)
add_pytest(evidence.stats test_stats.py)
add_pytest(evidence test_nccl.py EACH_FUNCTION)
