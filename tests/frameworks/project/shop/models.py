from django.db import models


class Order(models.Model):
    name = models.TextField(primary_key=True)
    state = models.TextField(default="new")
