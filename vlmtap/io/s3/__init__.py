"""Access to S3 through boto3, for corpora and for stores."""
