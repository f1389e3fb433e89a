"""Getting data onto a machine, from a bucket or an archive.

The machines transfer by themselves, in long operations. Buckets go through rclone, which has one
interface for S3 and OSS. A web archive is fetched with Python's own client, since rclone cannot
resume one.
"""
