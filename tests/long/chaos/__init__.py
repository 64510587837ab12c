"""Mixed jobs through three workers, under seeded faults: `make chaos`.

The workers are real processes on the scripted engine, so every job's right answer is known.

    cases.py       the jobs, and how each should end
    deployment.py  Redis with its replica and Sentinel, the links, the workers and the gateways
    load.py        the clients that send the jobs and read them
    web.py         the same for responses and batches, through the gateways
    webhooks.py    their receiver, and the verdict on what it has had
    storm.py       the faults
    audit.py       the verdict on each job
    run.py         puts them together
"""
