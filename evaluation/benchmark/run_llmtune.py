import llmtune
from benchmark.measuring import Job

job = Job()
llmtune.train(
    callbacks=[job],
    output_dir=job.output_dir,
    overwrite_cache=True,
    logging_steps=1,
    **job.flags,
)
