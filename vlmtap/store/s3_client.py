from vlmtap.io.s3.client import S3Client

__all__ = ["S3Client"]
